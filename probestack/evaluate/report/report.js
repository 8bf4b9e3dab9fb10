// Questions and answers reach the page only as textContent, never as markup.

const PAGE_ROWS = 25;
const KINDS = {
  all: () => true,
  missed: (answer) => answer.hallucinated && !answer.flagged,
  alarm: (answer) => !answer.hallucinated && answer.flagged,
};

const dataOf = (figure) => JSON.parse(figure.querySelector("script").textContent);

function element(tag, textContent, className = "") {
  return Object.assign(document.createElement(tag), { textContent, className });
}

function answerCell(answer) {
  const cell = element("td", "");
  const tokens = element("div", "", "tokens");
  answer.token_probabilities.forEach((probability, index) => {
    // A store may lack the tokens' text.
    const token = element("span", answer.tokens?.[index] ?? "\u2003");
    token.title = `probability ${probability}`;
    token.style.background = `rgb(230 159 0 / ${0.08 + 0.7 * (1 - probability)})`;
    tokens.append(token);
  });
  // Single tokens cannot spell a character that takes several, nor show a cut at a stop string.
  if (answer.tokens?.join("").trim() !== answer.response) cell.append(answer.response);
  cell.append(tokens);
  return cell;
}

function answerRow(answer) {
  const row = element("tr", "");
  const label = answer.hallucinated ? "hallucinated" : "right";
  const score = answer.probability.toFixed(2) + (answer.flagged ? " flagged" : "");
  row.append(
    Object.assign(element("td", answer.question), { title: answer.id }),
    answerCell(answer),
    element("td", answer.references.join("; "), "references"),
    element("td", label, label),
    element("td", score, answer.flagged ? "hallucinated" : "right"),
  );
  return row;
}

function showAnswers(figure) {
  const answers = dataOf(figure);
  const [search, kind, order, count, body, more] = figure.querySelectorAll(
    "input, select, output, tbody, button",
  );
  const textOf = (answer) => [answer.id, answer.question, answer.response, ...answer.references];
  const texts = answers.map((answer) => textOf(answer).join("\n").toLowerCase());

  function draw(rows) {
    const wanted = search.value.trim().toLowerCase();
    const found = answers
      .filter((answer, index) => texts[index].includes(wanted) && KINDS[kind.value](answer))
      .sort((a, b) => order.value * (a.rank - b.rank));
    body.replaceChildren(...found.slice(0, rows).map(answerRow));
    count.textContent = `${found.length} of ${answers.length}`;
    more.hidden = found.length <= rows;
  }

  figure.addEventListener("input", () => draw(PAGE_ROWS));
  figure.addEventListener("change", () => draw(PAGE_ROWS));
  more.addEventListener("click", () => draw(body.rows.length + 4 * PAGE_ROWS));
  draw(PAGE_ROWS);
}

function showChart(figure) {
  // With `ast`, Vega interprets its expressions, so the page's policy can forbid eval.
  const options = { actions: false, ast: true, renderer: "svg" };
  return vegaEmbed(figure.querySelector("div"), dataOf(figure), options);
}

document.querySelectorAll("figure.answers").forEach(showAnswers);
Promise.all([...document.querySelectorAll("figure.chart")].map(showChart)).then(() => {
  document.body.dataset.drawn = "true";
});
