// Panels for prequential metrics and for challengers.

const NO_LABELS = "No labels yet.";
const FROZEN_NOTE = "Frozen is what a served snapshot scores: weights fixed for 1,000 labelled events.";
const EVENT_AXIS = { title: "event", hoverformat: ",d", showgrid: false };
const formatLossName = (summary) => summary.loss_name.replace("mean_", "").replaceAll("_", " ");
const getIncidents = (drift) => [...drift.open_incidents, ...drift.recent_incidents];

function createIncidentBand({ opened_row, row, state }, end) {
  const x1 = state === "open" ? Math.max(end, row) : row;
  const band = { type: "rect", x0: opened_row, x1, yref: "paper", y0: 0, y1: 1, layer: "below" };
  return { ...band, fillcolor: getTranslucentColour("warning", state === "open" ? 0.12 : 0.06), line: { width: 0 } };
}

function createIncidentMarkers(incidents) {
  return {
    type: "scatter",
    mode: "markers",
    name: "incident",
    x: incidents.map((incident) => incident.opened_row),
    y: incidents.map(() => 0.975),
    yaxis: "y2",
    text: incidents.map((incident) => escapeLabel(shortenNames([incident.feature ?? incident.kind], 60)[0], 60)),
    hoverinfo: "text+name",
    marker: { color: getColour("warning"), symbol: "triangle-down", size: 9 },
  };
}

// A model's initial loss can be orders of magnitude too high, which needs a log scale.
function needsLogScale(values) {
  const defined = values.filter((value) => value !== null);
  return Math.min(...defined) > 0 && Math.max(...defined) > 100 * Math.min(...defined);
}

const lossPanel = {
  id: "loss",
  title: "Loss against the base rate",
  columnSpan: 2,
  getCaption: ({ summary }) =>
    `Mean ${formatLossName(summary)} of predictions made before their labels were seen. Lower is better.` +
    (summary.frozen ? ` ${FROZEN_NOTE}` : ""),
  selectData: ({ evaluation: { history }, frozen_history: frozen, drift }) =>
    history.row.length ? { history, frozen, incidents: getIncidents(drift) } : NO_LABELS,
  render(body, { history, frozen, incidents }) {
    const traces = [
      createLineTrace("base rate", history.row, history.base_rate_loss, "reference", { width: 1.5 }),
      createLineTrace("model", history.row, history.loss, "model", { fill: "tonexty", fillcolor: getTranslucentColour("model", 0.1) }),
      createLineTrace("frozen", frozen.row, frozen.loss, "secondary", { width: 1.2 }),
      createIncidentMarkers(incidents),
    ];
    renderChart(ensureChild(body, "chart"), traces, {
      legend: true,
      hovermode: "x unified",
      x: EVENT_AXIS,
      y: { type: needsLogScale([...history.loss, ...frozen.loss, ...history.base_rate_loss]) ? "log" : "linear" },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      shapes: incidents.map((incident) => createIncidentBand(incident, history.row.at(-1))),
    });
  },
};

// Create a trace for the overall window and, above it, one for the recent window.
function createWindowTraces({ overall, recent }, createTrace) {
  const windows = [["overall", overall, "reference"], ["recent", recent, "model"]];
  return windows.filter(([, data]) => data).map(([name, data, colourName]) => createTrace(name, data, colourName));
}

const calibrationPanel = {
  id: "calibration",
  title: "Calibration",
  getCaption: () => "Events in ten bins by prediction. The diagonal is perfect calibration.",
  selectData({ evaluation: { task, overall, recent } }) {
    if (!overall.calibration_bins.length) return NO_LABELS;
    return { task, overall: overall.calibration_bins, recent: recent.calibration_bins };
  },
  render(body, bins) {
    const traces = createWindowTraces(bins, (name, groups, colourName) => {
      const [x, y] = ["mean_prediction", "mean_label"].map((key) => groups.map((group) => group[key]));
      return createLineTrace(name, x, y, colourName, { mode: "lines+markers" });
    });
    const values = traces.flatMap(({ x, y }) => [...x, ...y]);
    const range = [Math.min(...values), Math.max(...values)];
    const [x, y] = bins.task === "classes" ? ["confidence", "accuracy"] : ["mean prediction", "mean label"];
    const diagonal = { ...createReferenceLine(range, range), showlegend: false };
    renderChart(ensureChild(body, "chart"), [diagonal, ...traces], { legend: true, x: { title: x }, y: { title: y } });
  },
};

// The ROC and precision-recall panels differ in their axes, and in the baseline of a random classifier.
function createRankingPanel({ id, title, describe, x, y, getBaseline }) {
  const hovertemplate = "threshold %{customdata:.3~r}<br>%{x:.3f}, %{y:.3f}<extra></extra>";
  const createAxisOptions = (key) => ({ title: key.replaceAll("_", " "), range: [-0.01, 1.02] });
  return {
    id,
    title,
    getCaption: (data) => describe(data.summary),
    selectData({ evaluation: { task, overall, recent }, summary }) {
      if (task !== "binary") return null;
      if (!overall.curves) return "Waiting for both a positive and a negative label.";
      const { threshold, mean_label } = summary.recent;
      return { overall: overall.curves, recent: recent.curves, threshold, rate: mean_label };
    },
    render(body, data) {
      const traces = createWindowTraces(data, (name, curves, colourName) => ({
        ...(name === "recent" ? createAreaTrace : createLineTrace)(name, curves[x], curves[y], colourName),
        customdata: curves.thresholds,
        hovertemplate,
      }));
      if (data.threshold) {
        const options = { customdata: [data.threshold.value], hovertemplate };
        const point = createLineTrace("threshold", [data.threshold[x]], [data.threshold[y]], "secondary", options);
        traces.push({ ...point, marker: { ...point.marker, size: 9 } });
      }
      const baseline = { ...createReferenceLine([0, 1], getBaseline(data.rate)), showlegend: false };
      const layout = { legend: true, x: createAxisOptions(x), y: createAxisOptions(y) };
      renderChart(ensureChild(body, "chart"), [baseline, ...traces], layout);
    },
  };
}

const rocPanel = createRankingPanel({
  id: "roc",
  title: "ROC",
  describe: ({ auc, recent }) => `AUC ${formatMetric(recent.auc)} recently, ${formatMetric(auc)} overall.`,
  x: "false_positive_rate",
  y: "recall",
  getBaseline: () => [0, 1],
});

const precisionPanel = createRankingPanel({
  id: "precision",
  title: "Precision and recall",
  describe: ({ average_precision, recent }) =>
    `Average precision ${formatMetric(recent.average_precision)} recently, ${formatMetric(average_precision)} overall.`,
  x: "recall",
  y: "precision",
  getBaseline: (rate) => [rate, rate],
});

const METRICS = [
  ["Labelled events", (metrics) => metrics.judged, formatCount],
  ["Loss", (metrics) => metrics.loss, formatMetric],
  ["Deviance explained", (metrics) => metrics.deviance_explained, formatPercent],
  ["AUC", (metrics) => metrics.auc, formatMetric],
  ["Average precision", (metrics) => metrics.average_precision, formatMetric],
  ["RMSE", (metrics) => metrics.rmse, formatMetric],
  ["Error rate", (metrics) => metrics.error_rate, formatPercent],
  ["Minimum-cost threshold", (metrics) => metrics.threshold?.value, formatMetric],
  ["Precision at threshold", (metrics) => metrics.threshold?.precision, formatPercent],
  ["Recall at threshold", (metrics) => metrics.threshold?.recall, formatPercent],
  ["Alert precision", (metrics) => metrics.alerts?.precision, formatPercent],
  ["Alert recall", (metrics) => metrics.alerts?.recall, formatPercent],
];

const metricsPanel = {
  id: "metrics",
  title: "Metrics",
  getCaption: ({ summary: { warmup_count: warmupCount, holdout } }) =>
    (warmupCount ? `The warm-up is left out: ${formatCount(warmupCount)} scored before any label was learned. ` : "") +
    (holdout ? "Held-out events are never trained on." : ""),
  selectData: ({ summary }) => (summary.judged ? summary : NO_LABELS),
  render(body, summary) {
    const windows = { Recent: summary.recent, Overall: summary, Frozen: summary.frozen, "Held out": summary.holdout };
    const columns = Object.entries(windows).filter(([, metrics]) => metrics);
    const defined = METRICS.filter(([, getValue]) => !isMissing(getValue(summary)));
    const rows = defined.map(([name, getValue, format]) => [name, ...columns.map(([, metrics]) => format(getValue(metrics)))]);
    ensureChild(body, "table").replaceChildren(createTable(["", ...columns.map(([name]) => name)], rows));
  },
};

const meansPanel = {
  id: "means",
  title: "Predictions and labels",
  columnSpan: 2,
  getCaption: ({ evaluation }) =>
    evaluation.task === "classes"
      ? "Confidence in the top class, and its accuracy."
      : "Their means over the stream.",
  selectData: ({ evaluation: { task, history } }) => (task === "binary" ? null : history.row.length ? history : NO_LABELS),
  render(body, history) {
    const traces = [
      createLineTrace("observed", history.row, history.mean_label, "reference"),
      createLineTrace("predicted", history.row, history.mean_prediction, "model"),
    ];
    renderChart(ensureChild(body, "chart"), traces, { legend: true, hovermode: "x unified", x: EVENT_AXIS });
  },
};

function createComparison({ difference, difference_standard_error: error, failure }) {
  if (failure) return createBadge("critical", "failed");
  if (isMissing(difference) || isMissing(error)) return "n/a";
  const isTied = Math.abs(difference) <= 2 * error;
  const [level, status] = isTied ? ["waiting", "tied"] : difference < 0 ? ["good", "better"] : ["warning", "worse"];
  const text = `${difference < 0 ? "−" : "+"}${formatMetric(Math.abs(difference))} ± ${formatMetric(2 * error)} `;
  return createElement("span", "", text, createBadge(level, status));
}

function createModelTable(summary) {
  const [title, key] = [["AUC", "auc"], ["Error rate", "error_rate"], ["RMSE", "rmse"]].find(([, key]) => key in summary);
  const createCells = (model) => [formatCount(model.learned), ...[model.loss, model.recent?.loss, model[key]].map(formatMetric)];
  const championCells = createCells(summary.challengers[summary.champion] ?? summary);
  const others = Object.entries(summary.challengers).filter(([name]) => name !== summary.champion);
  const rows = [
    [createElement("strong", "", summary.champion), ...championCells, createBadge("good", "champion")],
    ...others.map(([name, model]) => [name, ...createCells(model), createComparison(model)]),
  ];
  return createTable(["Model", "Learned", "Loss", "Recent", title, "Against the champion"], rows);
}

function describeChallengers({ challengers, promotions = [] }) {
  const models = Object.entries(challengers);
  return [
    ...models.filter(([, { failure }]) => failure).map(([name, { failure }]) => `${name} failed: ${failure}`),
    ...models.filter(([, { skipped }]) => skipped)
      .map(([name, { skipped }]) => `Load shedding skipped ${formatCount(skipped)} events for ${name}.`),
    ...promotions.slice(-3).map(({ champion, replaced, row }) => `${champion} replaced ${replaced} at event ${formatCount(row)}.`),
  ];
}

const challengersPanel = {
  id: "challengers",
  title: "Challengers",
  columnSpan: 3,
  getCaption: () => "The paired per-event loss difference, with two standard errors. Below zero is better.",
  selectData({ summary, challengers, evaluation }) {
    if (!Object.keys(summary.challengers ?? {}).length) return null;
    return { summary, histories: { [summary.champion]: evaluation.history, ...challengers } };
  },
  render(body, { summary, histories }) {
    const container = ensureChild(body, "two-columns");
    const annotations = describeChallengers(summary).map((text) => createElement("p", "annotation", text));
    const tableColumn = ensureChild(container, "");
    ensureChild(tableColumn, "table stacked").replaceChildren(createModelTable(summary));
    ensureChild(tableColumn, "", 1).replaceChildren(...annotations);
    const labels = shortenNames(Object.keys(histories), 24);
    const traces = Object.values(histories).map(({ row, loss_so_far }, index) => {
      // Skip the first 5% of points, whose high loss would compress the y axis.
      const first = Math.floor(row.length / 20);
      const color = SERIES_COLOURS[index % SERIES_COLOURS.length];
      return createLineTrace(escapeLabel(labels[index]), row.slice(first), loss_so_far.slice(first), "model", { color });
    });
    const layout = { legend: true, hovermode: "x unified", x: EVENT_AXIS, y: { title: "cumulative mean loss" } };
    renderChart(ensureChild(container, "chart", 1), traces, layout);
  },
};
