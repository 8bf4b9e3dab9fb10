// Lists of rows that can be searched, filtered and sorted.
// Questions and answers reach the page only as textContent, never as markup.

const PAGE_ROWS = 25;
const SOURCES = document.querySelector("meta[name=probestack-sources]").content;

const dataOf = (figure) => JSON.parse(figure.querySelector("script").textContent);

function element(tag, textContent = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent, className });
}

function holding(tag, className, ...children) {
  const parent = element(tag, "", className);
  parent.append(...children.filter(Boolean));
  return parent;
}

/** Mark an element as one whose text the search reads. */
function searched(node) {
  node.dataset.searched = "";
  return node;
}

/** Hide a long text under a title, until the reader opens it or the search finds a word in it. */
const folded = (title, ...children) =>
  holding("details", "", element("summary", title), holding("div", "", ...children));

/** Remove case, accents and the kind of white space, none of which a search heeds. */
const plain = (text) =>
  text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f]/g, "").replaceAll("ς", "σ")
    .replace(/[‘’]/g, "'").replace(/\s/g, " ");

function wordsOf(query) {
  const words = [...plain(query).matchAll(/["“”]([^"“”]*)["“”]?|[^ "“”]+/g)];
  return words.map((word) => (word[1] ?? word[0]).trim()).filter(Boolean);
}

/** Return a range for each place where an element's text has one of the words. */
function rangesOf(words, node) {
  const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
  const places = [];
  let text = "";
  while (walker.nextNode()) {
    let offset = 0;
    for (const character of walker.currentNode.data) {
      text += plain(character);
      while (places.length < text.length) {
        places.push([walker.currentNode, offset, offset + character.length]);
      }
      offset += character.length;
    }
  }
  return words.flatMap((word) => {
    const ranges = [];
    for (let at = text.indexOf(word); at >= 0; at = text.indexOf(word, at + word.length)) {
      const [[startContainer, startOffset], [endContainer, , endOffset]] =
        [places[at], places[at + word.length - 1]];
      ranges.push(new StaticRange({ startContainer, startOffset, endContainer, endOffset }));
    }
    return ranges;
  });
}

const foundRanges = new Map();

/** Unfold whatever hides a range of an element's text, and scroll its box to it. */
function reveal(node, { startContainer, startOffset, endContainer, endOffset }) {
  node.closest("details")?.setAttribute("open", "");
  const box = node.closest("td [role=group]");
  if (!box) return;
  const range = new Range();
  range.setStart(startContainer, startOffset);
  range.setEnd(endContainer, endOffset);
  const below = range.getBoundingClientRect().top - box.getBoundingClientRect().top;
  box.scrollBy(0, below - box.clientHeight / 2);
}

/** Highlight the words in a list's rows, and bring the first in each text into view. */
function showFound(body, words) {
  const nodes = words.length ? [...body.querySelectorAll("[data-searched]")] : [];
  foundRanges.set(body, nodes.flatMap((node) => {
    const ranges = rangesOf(words, node);
    if (ranges.length) reveal(node, ranges[0]);
    return ranges;
  }));
  CSS.highlights?.set("found", [...foundRanges.values()].flat().reduce(
    (highlight, range) => highlight.add(range), new Highlight(),
  ));
}

/**
 * Bring to life each list with this name. `cellsOf` makes a row's cells, and `textsOf` gives the
 * texts that those cells mark as `searched`.
 */
function showRowLists(name, cellsOf, textsOf) {
  document.querySelectorAll(`figure.rows.${name}`).forEach((figure, index) => {
    showRowList(figure, `${SOURCES} ${name} ${index}`, cellsOf, textsOf);
  });
}

function showRowList(figure, key, cellsOf, textsOf) {
  const rows = dataOf(figure);
  const [form, count, body, more] = figure.querySelectorAll("form, output, tbody, button");
  const { search, kind, order } = form.elements;
  const headings = [...figure.querySelectorAll("th")].map((heading) => heading.textContent);
  const texts = rows.map((row) => textsOf(row).filter(Boolean).map(plain).join("\n"));
  const valueKey = (control) => (control.type === "checkbox" ? "checked" : "value");
  let shown = PAGE_ROWS;

  function tableRow(row) {
    const cells = cellsOf(row);
    cells.forEach((cell, column) => (cell.dataset.heading = headings[column]));
    return holding("tr", "", ...cells);
  }

  function draw() {
    const words = wordsOf(search.value);
    const [, minus, field] = order.value.match(/(-?)(.*)/);
    const found = rows
      .filter((row, index) => words.every((word) => texts[index].includes(word)))
      .filter((row) => !kind.value || row.kinds.includes(kind.value))
      .sort((a, b) => (field ? (minus ? -1 : 1) * (a[field] - b[field]) : 0));
    body.replaceChildren(...found.slice(0, shown).map(tableRow));
    showFound(body, words);
    const asked = [search.value.trim(), kind.value && kind.selectedOptions[0].text].filter(Boolean);
    count.textContent = `${found.length} of ${rows.length}` +
      (asked.length ? ` match: ${asked.join("; ")}` : "") +
      (found.length > shown ? `. The first ${shown} are shown.` : "");
    more.hidden = found.length <= shown;
    for (const box of form.querySelectorAll("[type=checkbox]")) {
      figure.classList.toggle(box.name, box.checked);
    }
  }

  // The controls are kept in the history's entry, which outlives a reload and a visit elsewhere.
  function remember() {
    const values = [...form.elements].map((control) => control[valueKey(control)]);
    history.replaceState({ ...history.state, [key]: { values, shown } }, "");
  }

  function show(rowCount) {
    shown = rowCount;
    draw();
    remember();
  }

  const saved = history.state?.[key];
  saved?.values.forEach((value, index) => {
    form.elements[index][valueKey(form.elements[index])] = value;
  });
  shown = saved?.shown ?? shown;
  draw();

  form.addEventListener("input", ({ target }) => show(target.type === "checkbox" ? shown : PAGE_ROWS));
  form.addEventListener("change", ({ target }) => target.type === "select-one" && show(PAGE_ROWS));
  form.addEventListener("submit", (event) => event.preventDefault());
  more.addEventListener("click", () => {
    const first = shown;
    show(shown + 4 * PAGE_ROWS);
    // The keyboard goes on from the first new row, since the button has moved or gone.
    Object.assign(body.rows[first], { tabIndex: -1 }).focus();
  });
  addEventListener("popstate", () => show(shown));
}
