// Panels for drift and feature importance.

const DRIFT_COLOURS = { drifting: "warning", moved: "secondary" };
// A column can have a high score without an incident, so its row shows the detector state.
const DRIFT_ANNOTATIONS = { drifting: "in an incident", moved: "warning", familiar: "recurring", warming: "warming up" };
let selectedColumnKey = null;

function renderHistograms(node, column) {
  const positions = column.bins.map((_, index) => index);
  const labels = column.bins.map((label) => escapeLabel(label, 18));
  const ticks = { tickvals: positions, ticktext: labels, tickfont: { size: 10 }, autotickangles: [0, -45] };
  const createBars = (name, colourName) => ({
    type: "bar",
    name,
    x: positions,
    y: column[name],
    customdata: column.bins.map((label) => escapeLabel(label, 60)),
    hovertemplate: "%{customdata}: %{y:.1%}",
    marker: { color: getColour(colourName), line: { width: 0 } },
  });
  renderChart(node, [createBars("before", "reference"), createBars("after", DRIFT_COLOURS[column.state] ?? "model")], {
    legend: true,
    barcornerradius: 2,
    bargap: 0.25,
    uirevision: column.key,
    x: { title: escapeLabel(shortenNames([column.name], 40)[0], 40), ...ticks, showgrid: false },
    y: { tickformat: ".0%" },
  });
}

const driftPanel = {
  id: "drift",
  title: "Drift by column",
  columnSpan: 2,
  getCaption: () => "Population stability index of each column against its reference. Select one to see its histograms.",
  selectData({ drift }) {
    const outputs = ["prediction", "label"].map((key) => drift[key] && { ...drift[key], name: `(${key})`, key });
    const inputs = drift.features.map((feature) => ({ ...feature, key: `column ${feature.name}` }));
    const columns = [...inputs, ...outputs].filter((column) => column?.bins.length);
    if (!columns.length) return "Collecting the reference windows.";
    return { columns, threshold: drift.threshold, incidentFeature: drift.open_incidents[0]?.feature };
  },
  render(body, data) {
    const { columns, threshold, incidentFeature } = data;
    const selected =
      columns.find(({ key }) => key === selectedColumnKey) ?? columns.find(({ name }) => name === incidentFeature) ?? columns[0];
    const largest = Math.max(2 * threshold, ...columns.map(({ score }) => score));
    const rows = columns.map(({ key, name, score, state }) => {
      const [colourName, annotation] = [DRIFT_COLOURS[state] ?? "model", DRIFT_ANNOTATIONS[state]];
      const row = createBarRow("button", { name, annotation, fraction: score / largest, colourName, value: formatFixed(score) });
      row.ariaPressed = key === selected.key;
      // A data update can replace the row between pointerdown and click.
      row.onpointerdown = row.onclick = () => {
        selectedColumnKey = key;
        this.render(body, data);
      };
      return row;
    });
    const split = ensureChild(body, "split");
    const list = ensureChild(split, "scroll");
    const hadFocus = list.contains(document.activeElement);
    list.replaceChildren(...rows);
    if (hadFocus) rows[columns.indexOf(selected)].focus({ preventScroll: true });
    renderHistograms(ensureChild(split, "chart", 1), selected);
  },
};

const topFeaturesPanel = {
  id: "top-features",
  title: "Top features",
  getCaption: ({ nonzeros }) => `By their effect on the score, of ${formatCount(nonzeros)} non-zero weights.`,
  selectData: ({ top_features: features }) => (features.length ? features : "The model has no weights to show."),
  render(body, features) {
    const largest = Math.max(...features.map(({ importance }) => importance)) || 1;
    const rows = features.map((entry) => {
      const name = isMissing(entry.class) ? entry.feature : `${entry.feature} → ${entry.class}`;
      const bar = { fraction: entry.importance / largest };
      // A spline has several weights, so it has no single sign.
      if (name === `${entry.column} (curve)`)
        return createBarRow("div", { ...bar, name: entry.column, colourName: "reference", value: "curve" });
      const colourName = entry.weight > 0 ? "model" : "secondary";
      return createBarRow("div", { ...bar, name, colourName, value: formatSigned(entry.weight) });
    });
    body.replaceChildren(...rows);
  },
};

const curvesPanel = {
  id: "curves",
  title: "Fitted curves",
  columnSpan: 2,
  getCaption: () => "The contribution of each numeric feature to the score, over its range.",
  selectData: ({ curves }) => (curves.length ? curves : null),
  render: renderCurves,
};
