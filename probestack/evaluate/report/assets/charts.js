// Fit the page to its window: the charts, the bars, and wide blocks, which the keyboard can scroll.

const AXIS_WIDTH = 70;
const PANEL_GAP = 25;

/** Put fewer panels in a row, or narrow a plain chart, if the window is too narrow for it. */
function fitted(spec, room) {
  if (spec.facet) {
    const panel = (spec.spec.width ?? spec.spec.layer[0].width) + PANEL_GAP;
    const columns = Math.max(1, Math.min(spec.columns, Math.floor((room - AXIS_WIDTH) / panel)));
    return { ...spec, columns };
  }
  return spec.width > room - AXIS_WIDTH ? { ...spec, width: room - AXIS_WIDTH } : spec;
}

const drawnCharts = new Map();

async function showChart(figure) {
  const whole = dataOf(figure);
  figure.classList.toggle("small", whole.width <= 270);
  const spec = fitted(whole, figure.clientWidth);
  const size = `${spec.columns} ${spec.width}`;
  const before = drawnCharts.get(figure);
  if (before?.size === size) return before.drawing;
  // With `ast`, Vega interprets its expressions, so the page's policy can forbid eval.
  const options = { actions: false, ast: true, renderer: "svg" };
  const drawing = Promise.resolve(before?.drawing).then((old) => {
    old?.finalize();
    return vegaEmbed(figure.querySelector(".scroll > div"), spec, options);
  });
  drawnCharts.set(figure, { size, drawing });
  return drawing;
}

/** Keep a section's bar from covering what is scrolled to, and show its own link among the rest. */
function fitBar(bar) {
  bar.parentNode.style.setProperty("--bar", `${bar.offsetHeight}px`);
  const link = bar.querySelector("[aria-current]");
  link?.parentNode.scrollTo(link.offsetLeft - 60, link.offsetTop - link.offsetHeight);
}

async function layOut() {
  document.querySelectorAll("section > header").forEach(fitBar);
  await Promise.all([...document.querySelectorAll("figure.chart")].map(showChart));
  for (const box of document.querySelectorAll(".scroll")) {
    box.tabIndex = box.scrollWidth > box.clientWidth ? 0 : -1;
  }
  document.body.dataset.drawn = innerWidth;
}

let resizing;
addEventListener("resize", () => {
  clearTimeout(resizing);
  resizing = setTimeout(layOut, 150);
});
layOut();
