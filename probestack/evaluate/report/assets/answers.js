// The cells of a test answer: turns, context and choices; thinking, reply and final answer.

const textOf = (pieces = []) => pieces.map(([text]) => text).join("");
const searchedText = (text, className = "") => searched(element("div", text, className));

function tokensOf(pieces) {
  return holding("div", "tokens", ...pieces.map(([text, probability]) => {
    const token = element("span", text);
    if (probability !== null) {
      token.dataset.probability = probability.toFixed(2);
      token.title = `probability ${probability}`;
      token.style.setProperty("--probability", probability);
    }
    return token;
  }));
}

function turnOf(role, content) {
  const turn = searchedText(content, "turn");
  turn.dataset.role = role;
  return turn;
}

function choiceOf({ text, probability, marks }) {
  const share = probability === null ? [] : [`${Math.round(100 * probability)}%`];
  const aside = element("span", [...marks, ...share].join(" · "), "aside");
  const choice = holding("div", ["choice", ...marks].join(" "), searchedText(text), aside);
  choice.style.setProperty("--probability", probability ?? 0);
  return choice;
}

function questionCell({ turns = [], context, question, choices = [] }) {
  const earlier = turns.map(([role, content]) => turnOf(role, content));
  const isLong = turns.length > 4 || turns.some(([, content]) => content.length > 300);
  return holding(
    "td",
    "",
    context && folded("Context", searchedText(context)),
    ...(isLong ? [folded(`Earlier turns (${turns.length})`, ...earlier)] : earlier),
    question && (turns.length ? turnOf("user", question) : searchedText(question)),
    ...choices.map(choiceOf),
  );
}

function answerCell({ thinking, reply, tokens, final }) {
  const nothing = thinking ? "No reply follows the thinking." : "The answer is empty.";
  return holding(
    "td",
    "",
    thinking && folded("Thinking", searched(tokensOf(thinking))),
    reply.length ? searched(tokensOf(reply)) : element("div", nothing, "aside"),
    final && searchedText(final, "final"),
    tokens && folded("Tokens", tokensOf(tokens)),
  );
}

showRowLists(
  "answers",
  (answer) => [
    questionCell(answer),
    answerCell(answer),
    searched(element("td", answer.references)),
    element("td", ...answer.truth),
    element("td", ...answer.outcome),
  ],
  ({ turns = [], choices = [], ...answer }) => [
    answer.context,
    ...turns.map(([, content]) => content),
    answer.question,
    ...choices.map((choice) => choice.text),
    textOf(answer.thinking),
    textOf(answer.reply),
    answer.final,
    answer.references,
  ],
);
