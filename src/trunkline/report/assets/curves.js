// Builds the grid of charts, with its smoothing slider and its filter.

function showCurves(open) {
  const series = DATA.series.map((metrics) => new Map(metrics));
  const all = series.flatMap((metrics) => [...metrics.values()]);
  const ends = [...DATA.axes.flatMap((axis) => [axis.first[0], axis.last.at(-1)]), ...all.map((one) => one.notFinite.at(-1))];
  const steps = ends.filter((step) => step !== undefined);
  const lastStep = Math.max(...steps, 1);
  const slider = byId("smoothing");
  slider.value = lastStep > 50 ? 3 : 0;
  const firstStep = Math.min(...steps, lastStep - 1);
  const reach = () => 0.12 * (slider.valueAsNumber / 10) ** 2 * (lastStep - firstStep); // the same for every run
  const view = { series, open, firstStep, lastStep, smoothing: reach() };
  const place = (specs, id) => {
    const charts = specs.map((spec) => new Chart(spec, view));
    byId(id).append(...charts.map((chart) => chart.element));
    return charts;
  };
  const main = place(DATA.main, "main-charts");
  let others = [];

  slider.oninput = () => {
    view.smoothing = reach();
    for (const chart of [...main, ...others]) chart.draw();
  };
  byId("thinned").hidden = !all.some((one) => one.low);
  byId("more").hidden = !DATA.rest.length;
  byId("more-count").textContent = DATA.rest.length;
  byId("more").ontoggle = () => {
    if (!others.length) others = place(DATA.rest, "other-charts");
  };
  byId("metric-filter").oninput = ({ target }) => {
    const wanted = target.value.trim().toLowerCase();
    for (const chart of others) chart.element.hidden = !chart.lines.some((line) => line.metric.toLowerCase().includes(wanted));
  };
}
