// Each panel of a chart is a plot of plotly.js. They share their margins and their range of x, so they line up.
const CROWD = "#d1d5dc", CURSOR = "rgba(0,114,178,0.18)", SHADE = "rgba(0,0,0,0.1)";
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");  // plotly reads some HTML in names

function tracesOf({ name, x, y, error, style, labels, region }, colour, legend) {
  const main = {
    x, y, name: asText(name), meta: region, showlegend: legend, text: labels.map(asText),
    mode: style === "dots" ? "markers" : style === "curve" || x.length < 3 ? "lines+markers" : "lines",
    line: { color: colour, width: 1.6 }, marker: { color: colour, size: labels.length ? 9 : 5 },
    error_y: { array: error, visible: style === "curve" && !!error, color: colour, thickness: 1, width: 2 },
  };
  if (!error || style === "curve") return [main];
  const edge = (sign) => ({ x, y: y.map((value, n) => value + sign * error[n]), mode: "lines", line: { width: 0 }, showlegend: false, hoverinfo: "skip" });
  return [edge(-1), { ...edge(1), fill: "tonexty", fillcolor: `${colour}33` }, main];
}

function tracesIn(panel) {
  const chosen = panel.series.some((series) => state.regions.includes(series.region));
  const standsOut = (series) => (series.region === null || !chosen ? series.named : state.regions.includes(series.region));
  const crowd = panel.series.filter((series) => series.faint && !standsOut(series));
  const [x, y] = ["x", "y"].map((axis) => crowd.flatMap((series) => [...series[axis], null]));
  const behind = crowd.length ? [{ x, y, mode: "lines", line: { color: CROWD, width: 1 }, showlegend: false, hoverinfo: "skip" }] : [];
  return behind.concat(panel.series.filter(standsOut).flatMap((series, place) => {
    const own = chosen && series.region !== null ? state.regions.indexOf(series.region) : place;
    return tracesOf(series, series.colour === null ? colourOf(own) : shared.colours[series.colour], !!series.name);
  }));
}

function rangeOf(chart) {
  const places = [...chart.panels.flatMap((panel) => panel.series.flatMap((series) => series.x)), ...chart.cursors.flat()];
  const known = places.filter((x) => x !== null).map((x) => (chart.log_x ? Math.log10(x) : x));
  const low = known.reduce((a, b) => Math.min(a, b), Infinity), high = known.reduce((a, b) => Math.max(a, b), -Infinity);
  return [low - 0.03 * (high - low || 1), high + 0.03 * (high - low || 1)];
}

function setUpChart(figure) {
  const chart = dataOf(figure), whole = rangeOf(chart);
  const plots = chart.panels.map(() => figure.insertBefore(document.createElement("div"), figure.lastElementChild));
  const span = ([x0, x1], fillcolor) => ({ type: "rect", yref: "paper", x0, x1, y0: 0, y1: 1, fillcolor, layer: "below", line: { color: "#0072b2", width: x0 === x1 ? 1.5 : 0, dash: "dot" } });
  let range = whole, drawn;

  function draw() {
    const cursor = chart.cursors[stepOf(figure)], shown = JSON.stringify([cursor, range, state.regions, figure.clientWidth]);
    if (shown === drawn) return;
    drawn = shown;
    chart.panels.forEach((panel, n) => {
      const last = n === plots.length - 1, traces = tracesIn(panel), named = traces.filter((trace) => trace.showlegend);
      const lines = Math.min(named.length, Math.ceil(named.reduce((sum, trace) => sum + 60 + 7.5 * trace.name.length, 0) / (0.8 * figure.clientWidth)));
      const axis = (label, log) => ({ title: { text: asText(label), standoff: 6, font: { size: 12 } }, type: log ? "log" : "linear", dtick: log ? "D2" : undefined, exponentformat: "none", minorloglabels: "complete", showline: true, zeroline: false });
      Plotly.react(plots[n], traces, {
        width: figure.clientWidth, height: (plots.length > 1 && (n || !panel.series.some((series) => series.region !== null)) ? 150 : 250) + 20 * lines + 30 * last,
        margin: { l: 68, r: 8, t: 8 + 20 * lines, b: last ? 48 : 22 }, font: { family: "system-ui, sans-serif", size: 12 },
        xaxis: { ...axis(last ? chart.x_label : "", chart.log_x), range: [...range] },
        yaxis: { ...axis(panel.label, panel.log), rangemode: panel.from_zero ? "tozero" : "normal", fixedrange: true },
        showlegend: named.length > 0, legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom", maxheight: 400 },
        shapes: [...chart.shaded.map((each) => span(each, SHADE)), ...(cursor ? [span(cursor, CURSOR)] : [])],
      }, { displayModeBar: false, typesetMath: false, doubleClick: "autosize", showTips: false });
    });
  }

  draw();
  for (const plot of plots) {
    plot.on("plotly_relayout", (changed) => {
      range = "xaxis.range[0]" in changed ? [changed["xaxis.range[0]"], changed["xaxis.range[1]"]] : whole;
      drawn = null;
      draw();
    });
    plot.on("plotly_click", ({ points: [{ x, data }] }) => {
      const kind = figure.closest("section").dataset.control, apart = chart.cursors.map(([from, to]) => Math.max(from - x, x - to));
      if (typeof data.meta === "number") choose([data.meta], true);
      if (apart.length) change({ [kind]: apart.indexOf(Math.min(...apart)) });
      showChosenRows();
    });
  }
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(figure);
  redraws.push(draw);
}

async function setUpCharts() {
  if (!shared.plotly) return;
  const text = new TextDecoder().decode(await inflate(shared.plotly));
  document.head.append(Object.assign(document.createElement("script"), { text }));
  all(".chart").forEach(setUpChart);
}
