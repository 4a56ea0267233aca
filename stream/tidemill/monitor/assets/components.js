// Formatters, DOM builders and chart helpers. User text enters the page only as text nodes or through `escapeLabel`.
"use strict";

const getColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const getTranslucentColour = (name, opacity) => getColour(name) + Math.round(opacity * 255).toString(16).padStart(2, "0");

const SERIES_COLOURS = ["#0d9488", "#6366f1", "#e08a1e", "#d9467a", "#2f8fd8", "#7fa32b", "#a05bd6", "#b5654a"];

const isMissing = (value) => value === null || value === undefined;
const createFormatter = (options) => {
  const format = new Intl.NumberFormat("en", options);
  return (value) => (isMissing(value) ? "n/a" : format.format(value));
};
const formatCount = createFormatter({ maximumFractionDigits: 0 });
const formatCompact = createFormatter({ notation: "compact", maximumSignificantDigits: 3 });
const formatPercent = createFormatter({ style: "percent", maximumFractionDigits: 1 });
const formatFixed = createFormatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
const formatMetric = (value) => {
  if (isMissing(value)) return "n/a";
  if (Math.abs(value) >= 1e6) return value.toExponential(2).replace("e+", "e");
  return Math.abs(value) >= 100 ? formatCount(value) : value.toPrecision(3);
};
const formatSmall = (size) => (size >= 0.001 ? size.toFixed(3) : size.toExponential(0));
function formatSigned(value) {
  const size = Math.abs(value);
  return (value < 0 ? "−" : "+") + (size >= 100 ? formatCompact(size) : size >= 0.01 ? formatFixed(size) : formatSmall(size));
}

// Truncate `text` to `length` characters and escape it, because Plotly parses tags and entities in labels.
function escapeLabel(text, length = 28) {
  const characters = [...String(text)];
  const truncated = characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : characters.join("");
  return truncated.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function getCommonPrefixLength(first, second) {
  let length = 0;
  while (length < first.length && first[length] === second[length]) length++;
  return length;
}

// Replace ranges of `characters` by "…" to fit `length`, keeping those nearest to the indices in `anchors`.
function elideCharacters(characters, anchors, length) {
  const getDistance = (index, anchor) => {
    const between = characters.slice(Math.min(index, anchor), Math.max(index, anchor) + 1).join("");
    return Math.abs(index - anchor) * (/^[\p{L}\p{N}]*$/u.test(between) ? 0.3 : index < anchor ? 2 : 1);
  };
  const getCost = (index) => Math.min(2 * index + 4, characters.length - index + 3, ...anchors.map((anchor) => getDistance(index, anchor)));
  const costs = characters.map((_, index) => getCost(index));
  const keptIndices = new Set();
  let result = "…";
  for (const index of [...characters.keys()].sort((first, second) => costs[first] - costs[second])) {
    keptIndices.add(index);
    const text = characters.map((character, position) => (keptIndices.has(position) ? character : "…")).join("").replace(/…+/g, "…");
    if ([...text].length > length) break;
    result = text;
  }
  return result;
}

// Return `names` with at most `length` characters each, keeping the parts in which they differ. Plotly needs `escapeLabel` too.
function shortenNames(names, length = 28) {
  const lists = names.map((name) => [...String(name)]);
  return lists.map((characters) => {
    if (characters.length <= length) return characters.join("");
    const anchors = new Set(lists.map((other) => getCommonPrefixLength(characters, other)));
    anchors.delete(characters.length);
    return elideCharacters(characters, [...anchors], length);
  });
}

// CSS truncates the end of a name. Where that makes a panel's names look alike, elide their shared parts instead.
function fitTruncatedNames() {
  isFitScheduled = false;
  for (const panel of document.querySelectorAll(".panel")) {
    const nodes = [...panel.querySelectorAll(".truncated")];
    for (const node of nodes) if (node.textContent !== node.title) node.textContent = node.title;
    const overflowing = nodes.filter((node) => node.scrollWidth > node.clientWidth);
    const lengths = overflowing.map((node) => Math.floor((0.85 * node.title.length * node.clientWidth) / node.scrollWidth));
    const [names, length] = [overflowing.map((node) => node.title), Math.min(...lengths)];
    const isAmbiguous = (name) => names.some((other) => other !== name && getCommonPrefixLength(name, other) > length / 2);
    shortenNames(names, length).forEach((text, index) => isAmbiguous(names[index]) && (overflowing[index].textContent = text));
  }
}

let isFitScheduled = false;
function scheduleNameFit() {
  if (!isFitScheduled) queueMicrotask(fitTruncatedNames);
  isFitScheduled = true;
}
addEventListener("resize", scheduleNameFit);

function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

const createBadge = (level, text) => createElement("span", `badge ${level}`, text);

function createTruncated(tag, text) {
  scheduleNameFit();
  return Object.assign(createElement(tag, "truncated", text), { title: text });
}

// Reuse child `index` of `parent` across renders, which preserves zoom and scroll positions.
function ensureChild(parent, className, index = 0) {
  return parent.children[index] ?? parent.appendChild(createElement("div", className));
}

function createTable(headings, rows) {
  const createCell = (tag, cell, index) => {
    const node = createElement(tag, "", cell);
    node.dataset.heading = headings[index];
    return node;
  };
  const createRow = (tag, cells) => createElement("tr", "", ...cells.map((cell, index) => createCell(tag, cell, index)));
  return createElement("table", "", createRow("th", headings), ...rows.map((cells) => createRow("td", cells)));
}

// A row with `name`, a bar that fills `fraction` of its track, and `value`.
function createBarRow(tag, { name, annotation = "", fraction, colourName, value }) {
  const bar = createElement("span", "");
  Object.assign(bar.style, { left: 0, width: `${100 * fraction}%`, background: `var(--${colourName})` });
  const label = createElement("span", "bar-name", createTruncated("span", name), createElement("small", "muted", annotation));
  const cells = [label, createElement("span", "track", bar), createElement("span", "number muted", value)];
  return createElement(tag, "bar-row", ...cells);
}

function createLineTrace(name, x, y, colourName, { dash, width = 2, color = getColour(colourName), ...options } = {}) {
  const mode = x.length > 1 ? "lines" : "markers";
  return { type: "scatter", mode, name, x, y, line: { color, width, dash }, marker: { color }, ...options };
}

const createAreaTrace = (name, x, y, colourName) =>
  createLineTrace(name, x, y, colourName, { fill: "tozeroy", fillcolor: getTranslucentColour(colourName, 0.1) });
const createReferenceLine = (x, y) => createLineTrace("", x, y, "reference", { dash: "dot", width: 1, hoverinfo: "skip" });

function createAxis({ title, ...options } = {}) {
  return {
    title: { text: title, standoff: 6, font: { size: 11 } },
    gridcolor: getColour("grid"),
    zeroline: false,
    automargin: true,
    nticks: 7,
    ticklabelstandoff: 4,
    hoverformat: ",.4~r",
    ...options,
  };
}

function renderChart(node, traces, { x, y, legend = false, ...layout } = {}) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: getColour("muted") };
  const theme = {
    font,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 8, r: 10, t: 6, b: 8 },
    xaxis: createAxis(x),
    yaxis: createAxis(y),
    showlegend: legend,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: getColour("card"), bordercolor: getColour("border"), font: { ...font, color: getColour("text") } },
    // On a touch screen, dragging must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    uirevision: "constant",
  };
  Plotly.react(node, traces, { ...theme, ...layout }, { displayModeBar: false, showTips: false });
  resizeObserver.observe(node);
}

const resizeObserver = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.offsetParent) Plotly.Plots.resize(target);
});

function clearNode(node) {
  for (const chart of node.querySelectorAll(".js-plotly-plot")) {
    resizeObserver.unobserve(chart);
    Plotly.purge(chart);
  }
  node.replaceChildren();
}

// Render one small chart for each {column, x, y} of `curves`, which may also have `xAxis` and `traceOptions`.
function renderCurves(body, curves) {
  const grid = ensureChild(ensureChild(body, "curves"), "small-multiples");
  if (grid.children.length > curves.length) clearNode(grid);
  curves.forEach(({ column, x, y, xAxis, traceOptions }, index) => {
    const cell = ensureChild(grid, "", index);
    ensureChild(cell, "").replaceChildren(createTruncated("h3", column));
    const layout = { x: { nticks: 4, ...xAxis }, y: { nticks: 5, zeroline: true, zerolinecolor: getColour("border") } };
    renderChart(ensureChild(cell, "chart", 1), [createLineTrace("", x, y, "model", traceOptions)], { ...layout, uirevision: column });
  });
}
