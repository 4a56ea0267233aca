// Panels for the regularisation path of `tidemill path` and its selected model.

const MAX_HEATMAP_COLUMNS = 20;
const MAX_LINEAR_AXIS_RATIO = 10;

// Escape `text` for a hover label, in lines that fit a phone.
const wrapLabel = (text) => (text.match(/.{1,36}/gsu) ?? []).slice(0, 8).map((line) => escapeLabel(line, 36)).join("<br>");

// A log axis on which `lambdas` decrease. A penalty of 0 is plotted one step beyond the smallest positive one.
// Best subsets have sizes in `lambdas`, on a linear axis.
function createPenaltyAxis({ lambdas, index_name }) {
  if (index_name === "size") return { x: lambdas, axis: { title: "subset size", tickformat: "d", dtick: Math.ceil(lambdas.length / 10) } };
  const positive = lambdas.filter((lambda) => lambda > 0);
  const [smallest, previous = smallest * 10] = positive.length ? positive.toReversed() : [1];
  const x = lambdas.map((lambda) => lambda || (smallest * smallest) / previous);
  const title = positive.length < lambdas.length ? "penalty (the last is 0)" : "penalty";
  // By default Plotly labels every digit of a short log axis. "D2" labels only 1, 2 and 5.
  const decades = Math.log10(x[0] / x.at(-1));
  const ticks = decades > 2 ? { dtick: 1 } : decades > 0.7 ? { dtick: "D2" } : { nticks: 4 };
  return { x, axis: { title, type: "log", autorange: "reversed", tickformat: ".3~g", ...ticks } };
}

function createSelectionLine(x) {
  const style = { color: getColour("muted"), width: 1, dash: "dash" };
  return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: style };
}

// A y axis for `paths`. If the largest dwarfs the median, it is linear near 0 and logarithmic beyond (asinh).
function createCoefficientAxis(paths) {
  const peaks = paths.map(({ values }) => Math.max(...values.map(Math.abs))).sort((first, second) => second - first);
  const median = peaks[Math.floor(peaks.length / 2)];
  const axis = { title: "standardised coefficient", zeroline: true, zerolinecolor: getColour("reference") };
  if (peaks.length <= SERIES_COLOURS.length || peaks[0] <= MAX_LINEAR_AXIS_RATIO * median) return { transform: (value) => value, axis };
  const unit = 10 ** Math.floor(Math.log10(Math.max(median, peaks[0] / 100)));
  const transform = (value) => Math.asinh(value / (2 * unit));
  const ticks = [0, ...[1, 3, 10, 30, 100, 300, 1000].flatMap((step) => [-step * unit, step * unit])];
  const ticktext = ticks.map((tick) => String(Number(tick.toPrecision(1))).replace("-", "−"));
  return { transform, axis: { ...axis, title: `${axis.title} (asinh scale)`, tickvals: ticks.map(transform), ticktext } };
}

const formatShownCount = (shownCount, totalCount) =>
  shownCount < totalCount ? `The largest ${formatCount(shownCount)} of ${formatCount(totalCount)}` : `All ${formatCount(totalCount)}`;
const getPathColour = (index) => SERIES_COLOURS[index] ?? getTranslucentColour("reference", 0.55);

function createSwatch(index) {
  const swatch = createElement("span", "swatch");
  swatch.style.background = getPathColour(index);
  return swatch;
}

// A name that is never truncated. It wraps after an underscore or a dot if it can.
const createTermName = (name) =>
  createElement("span", "term-name", ...name.split(/(?<=[_.=])/).flatMap((part) => [part, createElement("wbr", "")]));

function createTermRow(tag, name, bar) {
  const row = createBarRow(tag, { name: "", ...bar });
  row.firstChild.replaceWith(createTermName(name));
  return row;
}

// Emphasise the path of `feature`, or none if it is null.
function highlightPath(feature) {
  const chart = document.querySelector("#coefficients .js-plotly-plot");
  const isPlotted = chart.data.some(({ meta }) => meta.feature === feature);
  Plotly.restyle(chart, {
    opacity: chart.data.map(({ meta }) => (isPlotted && meta.feature !== feature ? 0.2 : 1)),
    "line.width": chart.data.map(({ meta }) => (meta.feature === feature ? 3 : meta.width)),
    "line.color": chart.data.map(({ meta }) => (meta.feature === feature ? getColour("text") : meta.colour)),
  });
}

const coefficientsPanel = {
  id: "coefficients",
  title: "Coefficient paths",
  getCaption({ path }) {
    // A format-1 snapshot has only the first features to enter, and no count.
    const count = path.coefficients.length;
    const shown = path.path_term_count ? formatShownCount(count, path.path_term_count) : `The first ${count}`;
    return `${shown} terms, as the change in score per standard deviation. The dashed line is the selected model.`;
  },
  columnSpan: 2,
  selectData: ({ path }) => (path.coefficients.length ? path : "No feature enters at these penalties."),
  render(body, path) {
    const { coefficients, chosen } = path;
    const { x, axis } = createPenaltyAxis(path);
    const { transform, axis: y } = createCoefficientAxis(coefficients);
    const traces = coefficients.map(({ feature, values }, index) => {
      const [colour, width] = [getPathColour(index), index < SERIES_COLOURS.length ? 2 : 1];
      return {
        ...createLineTrace("", x, values.map(transform), "model", { color: colour, width }),
        meta: { feature, colour, width },
        text: wrapLabel(feature),
        customdata: values,
        hovertemplate: "%{text}: %{customdata:.3~r}<extra></extra>",
      };
    });
    const names = coefficients.slice(0, SERIES_COLOURS.length).map(({ feature }) => feature);
    const entries = names.map((name, index) => createElement("span", "", createSwatch(index), createTermName(name)));
    ensureChild(body, "legend").replaceChildren(...entries);
    renderChart(ensureChild(body, "chart tall", 1), traces.toReversed(), { x: axis, y, shapes: [createSelectionLine(x[chosen])] });
  },
};

const selectedTermsPanel = {
  id: "selected-terms",
  title: "Selected model",
  columnSpan: 3,
  getCaption({ path }) {
    const shown = formatShownCount(path.selected_terms.length, path.selected_term_count);
    return `${shown} terms. Bars are standardised, and numbers are per unit. Click a term to find its path.`;
  },
  selectData: ({ path }) => path.selected_terms && (path.selected_terms.length ? path.selected_terms : "It has only an intercept."),
  render(body, terms) {
    const rows = terms.map(({ feature, coefficient, standardised }) => {
      const isCurve = isMissing(coefficient);
      const row = createTermRow("button", feature, {
        fraction: Math.abs(standardised / terms[0].standardised),
        colourName: isCurve ? "reference" : coefficient > 0 ? "model" : "secondary",
        value: isCurve ? "curve" : formatSigned(coefficient),
      });
      row.addEventListener("click", () => {
        const isPressed = row.ariaPressed !== "true";
        for (const other of rows) other.ariaPressed = String(isPressed && other === row);
        highlightPath(isPressed ? feature : null);
        if (isPressed) getElement("coefficients").scrollIntoView({ block: "nearest" });
      });
      return row;
    });
    ensureChild(ensureChild(body, "terms"), "").replaceChildren(...rows);
  },
};

// A format-1 snapshot has no list of terms.
const pathFeaturesPanel = { ...topFeaturesPanel, selectData: (data) => (data.path.selected_terms ? null : topFeaturesPanel.selectData(data)) };

const validationPanel = {
  id: "validation",
  title: "Cross-validation",
  getCaption: () => "Mean held-out deviance, with one standard error each way.",
  selectData: ({ path }) => (path.cv ? path : "The path was fitted with no folds."),
  render(body, path) {
    const { nonzeros, cv, best, one_standard_error, chosen } = path;
    const { x, axis } = createPenaltyAxis(path);
    const means = {
      ...createLineTrace("", x, cv.mean, "model", { mode: "markers", showlegend: false }),
      marker: { color: getColour("model"), size: 4 },
      error_y: { array: cv.standard_error, color: getTranslucentColour("reference", 0.7), thickness: 1, width: 0 },
      customdata: nonzeros,
      hovertemplate: "%{y:.4~r} with %{customdata:,} coefficients<extra></extra>",
    };
    const createMarker = (name, index, colourName, symbol) => ({
      ...createLineTrace(name, [x[index]], [cv.mean[index]], colourName, { hoverinfo: "skip" }),
      marker: { color: getColour(colourName), size: 11, symbol, line: { width: 2 } },
    });
    const markers = [
      createMarker("minimum", best, "secondary", "circle-open"),
      createMarker("one standard error", one_standard_error, "warning", "diamond-open"),
    ];
    const layout = { legend: true, x: axis, y: { title: "deviance" }, shapes: [createSelectionLine(x[chosen])] };
    renderChart(ensureChild(body, "chart tall"), [means, ...markers], layout);
  },
};

const criteriaPanel = {
  id: "criteria",
  title: "Information criteria",
  columnSpan: 3,
  getCaption: () => "Lower is better. The dashed line is the selected model.",
  selectData: ({ path, summary }) => (["aic", "bic"].includes(summary.path.choose) ? path : null),
  render(body, path) {
    const { x, axis } = createPenaltyAxis(path);
    const traces = [createLineTrace("AIC", x, path.criteria.aic, "model"), createLineTrace("BIC", x, path.criteria.bic, "secondary")];
    renderChart(ensureChild(body, "chart"), traces, { legend: true, x: axis, shapes: [createSelectionLine(x[path.chosen])] });
  },
};

const interactionMapPanel = {
  id: "interaction-map",
  title: "Interaction map",
  columnSpan: 2,
  getCaption: () => "The strength of each pair at the last penalty. A dot marks a pair in the selected model.",
  selectData: ({ path }) => (path.interactions.length ? path.interactions : null),
  render(body, interactions) {
    const columns = [...new Set(interactions.flatMap(({ pair }) => pair))].slice(0, MAX_HEATMAP_COLUMNS);
    const positions = columns.map((_, index) => index);
    const createMatrix = (value) => columns.map(() => columns.map(() => value));
    const [z, names, selectedCells] = [createMatrix(0), createMatrix(""), { x: [], y: [] }];
    for (const { pair, strength, selected } of interactions) {
      const indices = pair.map((column) => columns.indexOf(column));
      if (indices.includes(-1)) continue;
      for (const [row, column] of [indices, indices.toReversed()]) {
        z[row][column] = strength;
        names[row][column] = pair.map(wrapLabel).join(" ×<br>");
        if (selected) {
          selectedCells.x.push(column);
          selectedCells.y.push(row);
        }
      }
    }
    const heatmap = {
      type: "heatmap",
      z,
      customdata: names,
      hovertemplate: "%{customdata} %{z:.3~r}<extra></extra>",
      colorscale: [[0, getColour("grid")], [1, getColour("model")]],
      colorbar: { thickness: 8, outlinewidth: 0, nticks: 5 },
      xgap: 2,
      ygap: 2,
    };
    const ticktext = shortenNames(columns, 20).map((name) => escapeLabel(name));
    const ticks = { tickvals: positions, ticktext, ticks: "", showgrid: false };
    const range = [-0.5, columns.length - 0.5];
    const selectedTrace = createLineTrace("", selectedCells.x, selectedCells.y, "text", { mode: "markers", hoverinfo: "skip" });
    const layout = { x: { ...ticks, range }, y: { ...ticks, range: range.toReversed() } };
    renderChart(ensureChild(body, "chart tall"), [heatmap, selectedTrace], layout);
  },
};

// If most knots of `curve` are near one end of its range, space them evenly. Each segment is still linear.
function spaceKnotsEvenly(curve) {
  const { x } = curve;
  const medianFraction = (x[Math.floor(x.length / 2)] - x[0]) / (x.at(-1) - x[0]);
  if (x.length <= 2 || Math.abs(medianFraction - 0.5) < 0.4) return curve;
  const tickvals = [0, Math.floor(x.length / 2), x.length - 1];
  const ticktext = tickvals.map((index) => String(Number(x[index].toPrecision(3))));
  const xAxis = { title: "by quantile", tickvals, ticktext, tickangle: 0, range: [-0.05 * x.length, 1.05 * x.length] };
  return { ...curve, x: [...x.keys()], xAxis, traceOptions: { customdata: x, hovertemplate: "(%{customdata}, %{y})<extra></extra>" } };
}

const pathCurvesPanel = {
  ...curvesPanel,
  getCaption: () => "The contribution to the score of the most important numeric columns, over their range in the data.",
  selectData: ({ path }) => curvesPanel.selectData(path),
  render: (body, curves) => renderCurves(body, curves.map(spaceKnotsEvenly)),
};

const pairsPanel = {
  id: "pairs",
  title: "Pairs",
  getCaption: () => "Their strength, in order of entry. Grey ones were not selected.",
  selectData: interactionMapPanel.selectData,
  render(body, interactions) {
    const largest = Math.max(...interactions.map(({ strength }) => strength)) || 1;
    const rows = interactions.map(({ pair, strength, selected }) => {
      const colourName = selected ? "model" : "reference";
      return createTermRow("div", pair.join(" × "), { fraction: strength / largest, colourName, value: formatMetric(strength) });
    });
    ensureChild(body, "scroll tall").replaceChildren(...rows);
  },
};
