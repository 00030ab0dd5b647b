// Drawing with Plotly. Each function returns a chart's traces and layout.

const PALETTE = ["#4269d0", "#efb118", "#3ca951", "#a463f2", "#ff725c", "#6cc5b0", "#ff8ab7", "#9c6b4e", "#97bbf5", "#9498a0"];
const MAX_TICKS = 12, MAX_TICK_LENGTH = 22;

// Plotly reads some HTML in its labels, and %{...} in the templates of its hover text.
const plain = (text) => String(text).replace(/[&<>%$]/g, (letter) => `&#${letter.charCodeAt(0)};`);
const short = (text) => plain(text.length > MAX_TICK_LENGTH ? `…${text.slice(-MAX_TICK_LENGTH)}` : text);
const rounded = (value) => (value == null ? "" : String(Number(value.toPrecision(5))));
const inOrder = new Intl.Collator(undefined, { numeric: true }).compare;

function range(values) {
  const finite = values.filter(Number.isFinite);
  return [finite.reduce((a, b) => Math.min(a, b), Infinity), finite.reduce((a, b) => Math.max(a, b), -Infinity)];
}

function isWide(values, ratio) {
  const [low, high] = range(values);
  return low > 0 && high / low > ratio;
}

function axisType(values, scale) {
  return scale === "log" || (scale === "automatic" && isWide(values, 30)) ? "log" : "linear";
}

function draw(element, { traces, layout }) {
  const { color, fontFamily } = getComputedStyle(document.body);
  const axis = { gridcolor: "#8883", zeroline: false, automargin: true, exponentformat: "e" };
  const whole = {
    height: 280, margin: { l: 50, r: 10, t: 10, b: 40 }, showlegend: false, hovermode: "closest",
    paper_bgcolor: "#0000", plot_bgcolor: "#0000", font: { color, family: fontFamily },
    hoverlabel: { namelength: -1 }, ...layout,
    xaxis: { ...axis, ...layout.xaxis }, yaxis: { ...axis, ...layout.yaxis },
  };
  const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", "toImage"]];
  return Plotly.react(element, traces, whole, { responsive: true, displaylogo: false, modeBarButtons });
}

/** One metric of some runs over their steps. A cross marks where a run has diverged. */
function curvesChart(metric, runs, scale) {
  const drawn = runs.filter((run) => run.curves.has(metric)).reverse();
  const traces = drawn.map((run) => {
    const [x, y] = run.curves.get(metric);
    const last = run.state === "diverged" ? y.findLastIndex((value) => value !== null) : -1;
    const label = plain(run.label) + (run.state === "diverged" ? " (diverged)" : "");
    return {
      x, y, meta: run.row, mode: x.length < 15 || last >= 0 ? "lines+markers" : "lines",
      line: { color: run.colour, width: 1.6, dash: last >= 0 ? "dot" : "solid" },
      marker: { symbol: last >= 0 ? "x" : "circle", size: last >= 0 ? x.map((_, n) => (n === last ? 10 : 0)) : 5 },
      hovertemplate: `${label}<br>step %{x}<br><b>${plain(metric)} %{y:.5~g}</b><extra></extra>`,
    };
  });
  // A diverging run's last values would flatten all others, so it does not set the range.
  const sound = drawn.filter((run) => run.state !== "diverged").flatMap((run) => run.curves.get(metric)[1]);
  const values = sound.length ? sound : traces.flatMap((trace) => trace.y);
  const type = metric === "learning_rate" && scale === "automatic" ? "linear" : axisType(values, scale);
  const [low, high] = range(type === "log" ? values.map(Math.log10) : values), margin = (high - low) / 20;
  const isCut = drawn.some((run) => run.state === "diverged") && margin > 0;
  const yaxis = isCut ? { type, range: [low - margin, high + margin] } : { type, autorange: true };
  return { traces, layout: { xaxis: { title: { text: "step" } }, yaxis } };
}

/** The score of the finished runs against one key. */
function effectChart(key, column, objective, runs, scale) {
  const scored = runs.filter((run) => run.state === "finished" && run.score != null);
  const names = [...new Set(scored.map((run) => run.settings[column]))].sort(inOrder);
  const x = scored.map((run) => key.numbers?.[run.row] ?? names.indexOf(run.settings[column]));
  const y = scored.map((run) => run.score);
  const text = scored.map((run) => `${plain(run.label)}<br><b>${plain(objective)} ${rounded(run.score)}</b>`);
  const marker = { size: 8, color: scored.map((run) => run.colour) };
  const xaxis = { type: key.numbers && isWide(x, 9) ? "log" : "linear" };
  if (!key.numbers || names.length <= MAX_TICKS / 2) {
    const labelled = names.filter((_, n) => n % Math.ceil(names.length / MAX_TICKS) === 0);
    xaxis.tickvals = labelled.map((name) => x[scored.findIndex((run) => run.settings[column] === name)]);
    xaxis.ticktext = labelled.map(short);
  }
  const trace = { x, y, text, marker, customdata: scored.map((run) => run.row), mode: "markers", hoverinfo: "text" };
  return { traces: [trace], layout: { xaxis, yaxis: { type: axisType(y, scale) } } };
}

/** An axis of the parallel coordinates: each run's height on it from 0 to 1, and its ticks. */
function verticalAxis(title, texts, numbers) {
  const names = [...new Set(texts.filter((text) => text !== ""))].sort(inOrder);
  const places = numbers ?? texts.map((text) => names.indexOf(text));
  const isLog = Boolean(numbers) && isWide(numbers, 9);
  const warped = places.map((value) => (value == null ? null : isLog ? Math.log10(value) : value));
  const [low, high] = range(warped);
  const heights = warped.map((value) => (value == null ? null : high > low ? (value - low) / (high - low) : 0.5));
  const ticks = [];
  for (const n of [...texts.keys()].filter((n) => heights[n] != null).sort((a, b) => heights[a] - heights[b])) {
    if (!ticks.length || heights[n] - ticks.at(-1).height > 1 / MAX_TICKS) ticks.push({ height: heights[n], text: texts[n] });
  }
  return { title, heights, ticks };
}

/** Parallel coordinates, as lines. Plotly's own kind needs WebGL, and shows nothing on hover. */
function parallelChart(keys, objective, runs) {
  const axes = keys.map((key, column) => verticalAxis(
    key.name, runs.map((run) => run.settings[column]), key.numbers && runs.map((run) => key.numbers[run.row]),
  ));
  const scores = runs.map((run) => (run.state === "finished" ? run.score ?? null : null));
  axes.push(verticalAxis(objective, scores.map(rounded), scores));
  const byStyle = new Map(); // one trace for each run would be slow with thousands
  for (const [n, run] of [...runs.entries()].reverse()) {
    const line = { color: run.colour, width: runs.length > 200 ? 0.5 : 1.3, dash: scores[n] == null ? "dot" : "solid" };
    const style = JSON.stringify(line);
    if (!byStyle.has(style)) {
      byStyle.set(style, { x: [], y: [], text: [], customdata: [], line, marker: { size: 5 }, mode: "lines+markers", hoverinfo: "text" });
    }
    const trace = byStyle.get(style);
    const outcome = scores[n] == null ? run.state : `${plain(objective)} ${rounded(scores[n])}`;
    for (const [x, axis] of [...axes, null].entries()) {
      trace.x.push(axis && x);
      trace.y.push(axis && axis.heights[n]);
      trace.text.push(`${plain(run.label)}<br><b>${outcome}</b>`);
      trace.customdata.push(run.row);
    }
  }
  const annotations = axes.flatMap((axis, x) => axis.ticks.map((tick) => (
    { x, y: tick.height, text: short(tick.text), showarrow: false, xanchor: "left", xshift: 5, bgcolor: getComputedStyle(document.body).backgroundColor, opacity: 0.85 }
  )));
  const xaxis = {
    side: "top", tickvals: [...axes.keys()], ticktext: axes.map((axis) => plain(axis.title)),
    range: [-0.2, axes.length - 0.7], gridcolor: "#888", fixedrange: true,
  };
  const yaxis = { visible: false, range: [-0.06, 1.06], fixedrange: true };
  return { traces: [...byStyle.values()], layout: { height: 320, dragmode: "select", selections: [], annotations, xaxis, yaxis, margin: { l: 10, r: 10, t: 30, b: 10 } } };
}

/** Named curves of one run, such as the norms of its layers. */
function namedCurvesChart(curves) {
  const traces = Object.entries(curves).map(([name, [x, y]]) => ({ x, y, name: plain(name), mode: x.length > 1 ? "lines" : "markers" }));
  const yaxis = { type: axisType(traces.flatMap((trace) => trace.y), "automatic") };
  return { traces, layout: { showlegend: true, colorway: PALETTE, xaxis: { title: { text: "step" } }, yaxis } };
}
