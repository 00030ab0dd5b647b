// The page's state, its tables and its controls. Users' text only ever becomes a text node.

// More lines than this in one chart show nothing, and make the page slow.
const MAX_CURVES = 50, MAX_EFFECTS = 12;

const find = (selector) => document.querySelector(selector);
const data = JSON.parse(find("#data").textContent);
const keyNames = data.keys.map((key) => key.name);
const runs = data.runs.map((run, row) => {
  const metrics = new Map(Object.entries(run.metrics)), config = { ...data.usualConfig, ...run.config };
  const settings = keyNames.map((name, n) => [name, run.settings[n]]);
  const own = [["run", run.name], ["state", run.state], ["steps", run.steps]];
  const values = new Map([...own, ...metrics, ...settings, ...Object.entries(config).filter(([, value]) => value !== null)]);
  const texts = new Set(data.keys.filter((key) => !key.numbers).map((key) => key.name));
  const curves = new Map(Object.entries(run.curves));
  return { ...run, row, metrics, config, values, texts, curves, score: metrics.get(data.objective) };
});
const allMetrics = [...new Set(runs.flatMap((run) => [...run.curves.keys()]))];
const view = {
  passes: () => true,
  boxed: null, // the rows that a box in the parallel coordinates has kept
  hidden: new Set(),
  metrics: new Set(firstMetrics()),
  sorting: new Map(), // by table: its column, and 1 or -1
};

function firstMetrics() {
  const isScaled = runs.some((run) => run.curves.get("loss_scale")?.[1].some((value) => value !== 1));
  const usual = ["loss", data.objective.replace(/^best_eval/, "eval"), "learning_rate", ...(isScaled ? ["loss_scale"] : [])];
  const found = usual.filter((name) => allMetrics.includes(name));
  return found.length ? found : allMetrics.slice(0, 3);
}

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const dot = (run) => make("span", { style: `color: ${run.colour}` }, run.state === "diverged" ? "✖ " : "● ");

function duration(seconds) {
  const whole = Math.round(seconds), two = (number) => String(Math.floor(number) % 60).padStart(2, "0");
  return `${Math.floor(whole / 3600)}:${two(whole / 60)}:${two(whole)}`;
}

/** A cell is text, or has `content` to show and `value` to sort by. Empty ones always come last. */
function showTable(name, headings, rows) {
  const [column, sign] = view.sorting.get(name) ?? [];
  const valueOf = (row) => (typeof row.cells[column] === "string" ? row.cells[column] : row.cells[column].value) ?? "";
  const compare = (...pair) => {
    const [a, b] = pair.map(valueOf);
    return a === "" || b === "" ? (a === "") - (b === "") : sign * (asNumber(a) - asNumber(b) || inOrder(a, b));
  };
  const heading = (text, n) => {
    const onclick = () => {
      view.sorting.set(name, [n, n === column ? -sign : 1]);
      showTable(name, headings, rows);
      find(`#${name} th:nth-child(${n + 1}) button`).focus();
    };
    const ariaSort = n === column ? (sign > 0 ? "ascending" : "descending") : null;
    return make("th", { ariaSort }, make("button", { onclick }, text));
  };
  const line = ({ cells, run }) => {
    const row = make("tr", {}, ...cells.map((cell) => make("td", {}, ...[cell.content ?? cell].flat())));
    if (run) row.dataset.row = run.row;
    return row;
  };
  const body = make("tbody", {}, ...(sign ? rows.toSorted(compare) : rows).map(line));
  const head = make("thead", {}, make("tr", {}, ...headings.map(heading)));
  find(`#${name}`).hidden = !rows.length;
  find(`#${name} .scroll`).replaceChildren(make("table", {}, head, body));
}

const numberCell = (value) => ({ value, content: value === null ? "not finite" : rounded(value) });

function showRuns(listed) {
  const row = (run) => {
    const isShown = !view.hidden.has(run.row);
    const box = make("input", { type: "checkbox", checked: isShown, ariaLabel: "show", onchange: () => toggle(run) });
    return { run, cells: [
      { value: Number(isShown), content: box },
      { value: run.name, content: make("button", { onclick: () => showDetails(run) }, dot(run), run.name) },
      ...run.settings,
      { value: run.state, content: make("span", { className: run.state }, run.state) },
      { value: run.steps, content: run.steps.toLocaleString("en") },
      { value: run.seconds, content: duration(run.seconds) },
      ...data.columns.map((name) => numberCell(run.metrics.get(name))),
      run.reason ?? "",
    ] };
  };
  showTable("runs", ["show", "run", ...keyNames, "state", "steps", "duration", ...data.columns, "reason"], listed.map(row));
}

function showGroups(shown) {
  const isShown = new Set(shown.map((run) => run.row));
  const rows = data.groups.flatMap((group) => {
    const scores = group.runs.filter((row) => isShown.has(row)).map((row) => runs[row].score);
    const mean = scores.reduce((sum, score) => sum + score, 0) / scores.length;
    const squares = scores.reduce((sum, score) => sum + (score - mean) ** 2, 0);
    const spread = scores.length > 1 ? Math.sqrt(squares / (scores.length - 1)) : undefined;
    return scores.length ? [{ mean, cells: [...group.settings, ...[scores.length, mean, spread].map(numberCell)] }] : [];
  });
  if (data.goal) rows.sort((a, b) => (a.mean - b.mean) * (data.goal === "min" ? 1 : -1));
  showTable("groups", [...data.groupKeys, "runs", `mean ${data.objective}`, "std"], rows);
}

function showDetails(run) {
  const pairs = (entries) => make("table", {}, ...entries.filter(([, value]) => value).map(
    ([name, value]) => make("tr", {}, make("th", {}, name), make("td", {}, value)),
  ));
  const { state, reason, job, commit, folder } = run;
  const facts = Object.entries({ state, reason, duration: duration(run.seconds), job, commit, folder });
  find("#details").replaceChildren(
    make("form", { method: "dialog" }, make("button", {}, "Close")),
    make("h1", {}, run.name),
    make("pre", {}, run.command),
    pairs([...facts, ...run.notes.map((note) => ["note", note])]),
    ...(run.log ? [make("h2", {}, "The end of its log"), make("pre", {}, run.log)] : []),
    make("h2", {}, "Last metrics"),
    pairs([...run.metrics].map(([name, value]) => [name, numberCell(value).content])),
    make("h2", {}, "Config"),
    pairs(Object.entries(run.config).sort(([a], [b]) => inOrder(a, b))),
  );
  find("#details").showModal();
}

/** Fill a section with charts, given by their titles. */
function showCharts(section, charts) {
  const holder = section.querySelector(".charts");
  for (const old of holder.querySelectorAll(".js-plotly-plot")) Plotly.purge(old);
  const figures = charts.map(([title]) => make("figure", {}, make("figcaption", {}, title), make("div")));
  holder.replaceChildren(...figures);
  return figures.map(({ lastChild: plot }, n) => {
    const runAt = ({ points: [point] }) => runs[point.customdata ?? point.data.meta];
    draw(plot, charts[n][1]);
    plot.on("plotly_hover", (event) => markRow(runAt(event)));
    plot.on("plotly_click", (event) => runAt(event) && showDetails(runAt(event)));
    return plot;
  });
}

function markRow(run) {
  find("tr.chosen")?.classList.remove("chosen");
  find(`#runs tr[data-row="${run?.row}"]`)?.classList.add("chosen");
}

/** Pointing at a run in the legend fades the others' curves. */
function highlight(run) {
  for (const plot of document.querySelectorAll("#curves .js-plotly-plot")) {
    if (plot.data.length) Plotly.restyle(plot, { opacity: plot.data.map((trace) => (run && trace.meta !== run.row ? 0.15 : 1)) });
  }
}

function showCurves(listed, shown, scale) {
  const drawn = shown.filter((run) => run.curves.size).slice(0, MAX_CURVES);
  const inLegend = listed.filter((run) => drawn.includes(run) || view.hidden.has(run.row));
  const isCut = shown.filter((run) => run.curves.size).length > drawn.length;
  find("#curves").hidden = !allMetrics.length;
  find("#curves .hint").textContent = isCut ? `of the ${data.goal ? "best" : "first"} ${MAX_CURVES} runs shown; filter to see others` : "";
  showCharts(find("#curves"), [...view.metrics].map((metric) => [metric, curvesChart(metric, drawn, scale)]));
  find("#legend").replaceChildren(...inLegend.map((run) => make("button", {
    className: view.hidden.has(run.row) ? "off" : "", onclick: () => toggle(run),
    onmouseenter: () => highlight(run), onmouseleave: () => highlight(null),
  }, dot(run), run.label)));
}

function showKeys(shown, scale) {
  const hasKeys = data.keys.length > 0 && shown.length > 0;
  find("#parallel").hidden = find("#effects").hidden = !hasKeys;
  if (!hasKeys) return;
  const [plot] = showCharts(find("#parallel"), [["", parallelChart(data.keys, data.objective, shown)]]);
  plot.on("plotly_selected", (event) => {
    if (!event?.points.length) return;
    view.boxed = new Set(event.points.map((point) => point.customdata));
    setTimeout(show); // once Plotly is done with the chart
  });
  const effect = (key, n) => [key.name, effectChart(key, n, data.objective, shown, scale)];
  showCharts(find("#effects"), data.keys.slice(0, MAX_EFFECTS).map(effect));
}

function toggle(run) {
  view.hidden.delete(run.row) || view.hidden.add(run.row);
  show();
}

function chooseColours() {
  const column = find("#colour").selectedIndex - 1;
  const values = column < 0 ? [] : [...new Set(runs.map((run) => run.settings[column]))].sort(inOrder);
  for (const run of runs) run.colour = PALETTE[(column < 0 ? run.row : values.indexOf(run.settings[column])) % PALETTE.length];
}

function show() {
  const listed = runs.filter((run) => view.passes(run) && (view.boxed?.has(run.row) ?? true));
  const shown = listed.filter((run) => !view.hidden.has(run.row)), scale = find("#scale").value;
  const findings = shown.flatMap((run) => run.findings.map(
    ({ step, rule, action, message }) => ({ cells: [run.name, String(step), rule, action, message] }),
  ));
  const place = scrollY;
  chooseColours();
  const diverged = shown.filter((run) => run.state === "diverged").length;
  find("#count").textContent = `${shown.length} of ${runs.length} runs${diverged ? `, ${diverged} diverged` : ""}`;
  find("#reset").hidden = shown.length === runs.length;
  showTable("findings", ["run", "step", "rule", "action", "finding"], findings);
  showCurves(listed, shown, scale);
  showKeys(shown, scale);
  showGroups(shown);
  showRuns(listed);
  scrollTo(scrollX, place);
}

function applyFilter() {
  try {
    view.passes = parseFilter(find("#filter").value, runs);
    find("#mistake").hidden = true;
    show();
  } catch (error) {
    Object.assign(find("#mistake"), { hidden: false, textContent: error.message });
  }
}

let typing;
find("#filter").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(applyFilter, 200);
};
find("#reset").onclick = () => {
  Object.assign(view, { boxed: null, hidden: new Set() });
  find("#filter").value = "";
  applyFilter();
};
find("#colour").append(...["run", ...keyNames].map((name) => make("option", {}, name)));
find("#colour").onchange = find("#scale").onchange = show;
find("#metrics").append(...allMetrics.map((name) => {
  const onchange = () => {
    view.metrics.delete(name) || view.metrics.add(name);
    show();
  };
  return make("label", {}, make("input", { type: "checkbox", checked: view.metrics.has(name), onchange }), name);
}));
show();
for (const { run, charts } of data.norms.filter((each) => each.charts.length)) {
  const section = make("section", {}, make("h2", {}, `Norms by layer in ${runs[run].name}`), make("div", { className: "charts" }));
  find("#norms").append(section);
  showCharts(section, charts.map((chart) => [chart.title, namedCurvesChart(chart.curves)]));
}
