// The cells of a long answer: its text with the true and found spans, its source, and the outcome.

function markedText(pieces) {
  return holding("div", "response", ...pieces.flatMap(({ probability, parts }) => {
    const nodes = parts.map(([text, isTrue]) => (isTrue ? element("u", text) : text));
    if (probability === null) return nodes;
    const found = holding("mark", "", ...nodes);
    found.dataset.probability = probability.toFixed(2);
    found.title = `found, with a probability of ${found.dataset.probability}`;
    return [found];
  }));
}

/** Let a text run in its own direction, and be searched. */
const usersText = (node) => searched(Object.assign(node, { dir: "auto" }));

function sourceBox({ question, source }) {
  const box = holding(
    "div",
    "source",
    question && usersText(element("div", question, "question")),
    usersText(element("div", source)),
  );
  // A long source scrolls, which the keyboard can do once it has the focus.
  return Object.assign(box, { tabIndex: 0, role: "group", ariaLabel: "Source" });
}

function titled(title, text) {
  const line = searched(element("div", text, "aside"));
  line.dataset.title = title;
  return line;
}

function spanOutcome({ id, writer, outcome, missed, alarms, caught }) {
  const counts = { Missed: missed, "False alarms": alarms, Caught: caught };
  return holding(
    "td",
    "",
    ...Object.entries(counts).map(([title, n]) =>
      n && element("div", `${title}: ${n.toLocaleString("en")} character${n > 1 ? "s" : ""}`)),
    element("div", `Whole answer: ${outcome}`),
    writer && titled("Writer", writer),
    titled("Id", id),
  );
}

function spanKey() {
  const caught = holding("mark", "", element("u", "caught"));
  return holding("p", "key", element("u", "missed"), caught, element("mark", "false alarm"));
}

document.querySelectorAll(".marked > .note").forEach((note) => note.after(spanKey()));

showRowLists(
  "marked",
  (answer) => [
    holding("td", "", usersText(markedText(answer.pieces))),
    holding("td", "", sourceBox(answer)),
    spanOutcome(answer),
  ],
  ({ pieces, question, source, writer, id }) => [
    pieces.map(({ parts }) => textOf(parts)).join(""), question, source, writer, id,
  ],
);
