// The panel in which the reader changes the costs of errors or the review budget. The run is not affected.

const DEFAULT_ALERT_RATE = 0.01;
const DECISION_INPUTS = [
  ["false_positive_cost", "Cost of a false alert"],
  ["false_negative_cost", "Cost of a miss"],
  ["alert_percent", "Budget, % of events"],
];
// The reader's values, which outlast updates of the data.
const decisionValues = {};

// Return the points of `curves`, each with the fractions of all events that are flagged and that are errors.
function listOperatingPoints({ curves, rate }) {
  return curves.thresholds.map((threshold, index) => {
    const [found, falseAlerts] = [curves.recall[index] * rate, curves.false_positive_rate[index] * (1 - rate)];
    return { threshold, found, falseAlerts, flagged: found + falseAlerts };
  });
}

function interpolateBudget(points, budget) {
  const index = Math.max(points.findIndex((point) => point.flagged >= Math.min(budget, points.at(-1).flagged)), 1);
  const [before, after] = [points[index - 1], points[index]];
  const fraction = Math.min((budget - before.flagged) / (after.flagged - before.flagged), 1);
  const mix = (key) => before[key] + fraction * (after[key] - before[key]);
  return { threshold: after.threshold, found: mix("found"), falseAlerts: mix("falseAlerts"), flagged: mix("flagged") };
}

function createDecisionTable(data) {
  const values = { ...data.defaults, ...decisionValues };
  const points = listOperatingPoints(data);
  const getCost = ({ found, falseAlerts }) =>
    values.false_positive_cost * falseAlerts + values.false_negative_cost * (data.rate - found);
  const cheapest = points.reduce((best, point) => (getCost(point) < getCost(best) ? point : best));
  const choices = [cheapest, interpolateBudget(points, values.alert_percent / 100)];
  const rows = [
    ["Threshold", (point) => formatMetric(point.threshold)],
    ["Events flagged", (point) => formatPercent(point.flagged)],
    ["Precision", (point) => formatPercent(point.flagged ? point.found / point.flagged : null)],
    ["Recall", (point) => formatPercent(point.found / data.rate)],
    ["Cost per event", (point) => formatMetric(getCost(point))],
  ];
  return createTable(["", "Lowest cost", "Within the budget"], rows.map(([name, format]) => [name, ...choices.map(format)]));
}

function createDecisionInput(key, title, value, onChange) {
  const input = Object.assign(createElement("input", ""), { type: "number", name: key, min: 0, step: "any", value });
  input.addEventListener("input", () => {
    if (input.valueAsNumber > 0) decisionValues[key] = input.valueAsNumber;
    onChange();
  });
  return createElement("label", "", title, input);
}

const decisionsPanel = {
  id: "decisions",
  title: "Decisions",
  getCaption: () => "Over all labelled events. A change here affects only this page.",
  selectData({ evaluation: { overall }, summary, decisions }) {
    if (!overall.curves) return null;
    const defaults = { ...decisions, alert_percent: 100 * (decisions.alert_rate ?? DEFAULT_ALERT_RATE) };
    return { curves: overall.curves, rate: summary.mean_label, defaults };
  },
  render(body, data) {
    const [inputs, table] = [ensureChild(body, "decision-inputs"), ensureChild(body, "table", 1)];
    body.update = () => table.replaceChildren(createDecisionTable(data));
    if (!inputs.children.length) {
      const values = { ...data.defaults, ...decisionValues };
      inputs.append(...DECISION_INPUTS.map(([key, title]) => createDecisionInput(key, title, values[key], () => body.update())));
    }
    body.update();
  },
};
