// Panels for the sparse components of `tidemill components`.

const loadingsPanel = {
  id: "loadings",
  title: "Loadings",
  columnSpan: 2,
  getCaption: () => "The largest non-zero loadings of each component. loadings.csv has all of them.",
  selectData: ({ components }) => components.components,
  render(body, components) {
    const sections = components.map(({ loadings, nonzeros, variance_explained }, index) => {
      const rows = loadings.map(({ feature, loading }) =>
        createTermRow("div", feature, {
          fraction: Math.abs(loading / loadings[0].loading),
          colourName: loading > 0 ? "model" : "secondary",
          value: formatSigned(loading),
        }),
      );
      const shown = formatShownCount(loadings.length, nonzeros).toLowerCase();
      const heading = `Component ${index + 1}: ${formatPercent(variance_explained)} of the variance, ${shown} loadings`;
      return createElement("div", "", createElement("h3", "", heading), ...rows);
    });
    ensureChild(body, "").replaceChildren(...sections);
  },
};

const sparsityPanel = {
  id: "sparsity",
  title: "Variance and sparsity",
  getCaption: () => "Each point is one penalty. The dashed line is components.penalty.",
  selectData: ({ components }) => components,
  render(body, { penalties, columns }) {
    const getValues = (key) => penalties.map((metrics) => metrics[key]);
    const trace = createLineTrace("", getValues("columns"), getValues("variance_explained"), "model", {
      mode: "lines+markers",
      customdata: getValues("penalty"),
      hovertemplate: "%{y:.1%} with %{x:,} columns, at penalty %{customdata}<extra></extra>",
    });
    const x = { title: "selected columns", rangemode: "tozero" };
    const y = { title: "variance explained", tickformat: ".1~%", rangemode: "tozero" };
    renderChart(ensureChild(body, "chart tall"), [trace], { x, y, shapes: [createSelectionLine(columns)] });
  },
};

const COMPONENT_PANELS = [loadingsPanel, sparsityPanel];
