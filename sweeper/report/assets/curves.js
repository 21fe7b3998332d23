"use strict";
// The zoomable plot of every run's curve. figures/explorer.py makes its data. A run is a place in `explorer.ids`.

const MAX_DRAWN = 200; // more lines than this are slow to draw, and cannot be told apart
const MAX_POINTS = 30000; // drawn at once; zooming in brings the others back
let explorer, drawnFrom = [];
// The live page replaces this with a call to its server.
let seriesOf = async (runs, metric) => runs.map((run) => explorer.series[explorer.metrics.indexOf(metric)][run]);

function labelOf(run) {
  const own = explorer.axes.filter((axis) => axis.at[run] !== null);
  return own.map((axis) => `${axis.short}=${axis.values[axis.at[run]]}`).join(" ");
}

const STATES = ["done", "pruned", "failed", "running", "waiting"];
const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

// Reads a word of the filter, as the commands read a RUN: a condition on a varied key, a state, or an id's start.
// Any other word matches part of a label. A run must meet one word of each group.
function readWord(word) {
  const { axes, ids, states } = explorer;
  const [, name, sign, wanted] = word.match(/^(.+?)(!=|<=|>=|=|<|>)(.*)$/) ?? [];
  const named = axes.filter((axis) => name && `.${axis.name}`.toLowerCase().endsWith(`.${name}`));
  if (!name) {
    if (STATES.includes(word)) return { group: "state", test: (run) => states[run] === word };
    return { group: word, test: (run) => `${labelOf(run)} ${states[run]}`.toLowerCase().includes(word) || ids[run].startsWith(word) };
  }
  if (!named.length && name !== "state") return { group: word, test: () => false, unknown: name };
  const valuesOf = (run) => (named.length ? named.map((axis) => axis.values[axis.at[run]]) : [states[run]]);
  const same = (text) => [wanted, ...wanted.split(",")].some((one) => one && (one === text?.toLowerCase() || Number(one) === Number(text)));
  const holds = (text) => (ORDERS[sign] ? ORDERS[sign](Number(text), Number(wanted)) : same(text) === (sign === "="));
  return { group: sign === "=" ? name : word, test: (run) => !wanted || valuesOf(run).some(holds) };
}

function showLegend(axis) {
  const count = axis ? axis.values.length : 0;
  const places = count > 16 ? [0, 1, 2, 3, 4, 5, 6, 7].map((n) => Math.round((n * (count - 1)) / 7)) : [...Array(count).keys()];
  byId("curve-legend").replaceChildren(...places.map((place) => {
    const entry = document.createElement("span");
    entry.appendChild(document.createElement("i")).style.background = axis.colours[place];
    entry.append(axis.values[place]);
    return entry;
  }));
}

// The indices to draw: in each of `parts` stretches of the view, the lowest point, the highest and a gap.
// What lies out of view is one stretch on each side, with the points that lead into the view.
function visible(places, values, [from, to], parts) {
  const stretch = (at) => Math.min(parts, Math.max(-1, Math.floor(((places[at] - from) / (to - from)) * parts)));
  const kept = new Set();
  for (let first = 0, next = 0; first < places.length; first = next) {
    const here = stretch(first);
    let low, high, gap;
    for (; next < places.length && (next === first || stretch(next) === here); next++) {
      if (values[next] === null) gap ??= next;
      else {
        if (!(values[low] <= values[next])) low = next;
        if (!(values[high] >= values[next])) high = next;
      }
    }
    for (const at of [low, high, gap, ...(here < 0 || here === parts ? [first, next - 1] : [])]) kept.add(at);
  }
  if (places.length) kept.add(0).add(places.length - 1).delete(undefined);
  return [...kept].sort((a, b) => a - b);
}

// An exponential moving average of the logged values, without the bias of its start. A gap stays a gap.
function smoothed({ values, means = values, counts }, decay) {
  let sum = 0, weight = 0;
  return values.map((value, at) => {
    const kept = decay ** (counts ? counts[at] : Number(value !== null));
    sum = kept * sum + (1 - kept) * means[at];
    weight = kept * weight + (1 - kept);
    return value === null ? null : sum / weight;
  });
}

const drawCurves = oneAtATime(async () => {
  const index = explorer, { axes, ids, states, overs, lacking = [] } = index;
  const [metric, over] = [byId("metric").value, byId("over").value];
  const colour = axes.find((axis) => axis.name === byId("colour").value);
  const [logX, logY] = [byId("log-x").checked, byId("log-y").checked];
  const span = Math.round(10 ** byId("smooth").value);
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean).map(readWord);
  const meets = (run) => words.every(({ group }) => words.some((word) => word.group === group && word.test(run)));
  const logged = [...ids.keys()].filter((run) => !lacking[run]);
  const matching = logged.filter(meets);
  const drawn = matching.slice(0, MAX_DRAWN).reverse();
  const labels = drawn.map(labelOf);
  const parts = Math.floor(MAX_POINTS / 2 / drawn.length);
  const before = byId("curve-plot").layout?.xaxis;
  const meaning = `${over} ${logX}`;
  const zoom = before && !before.autorange && before.uirevision === meaning && before.range;
  const series = await seriesOf(drawn, metric, over, zoom ? zoom.map((end) => (logX ? 10 ** end : end)) : []);
  const inputs = [index, location.search, String(zoom), ...series];
  if (inputs.every((one, at) => one === drawnFrom[at]) && byId("curve-plot").layout) return;
  drawnFrom = inputs;
  const fromOne = logX && over === "step"; // a log axis has no 0
  const standsOut = (run) => (recalled("run") ? ids[run] === recalled("run") : states[run] === "running");
  const traces = drawn.map((run, number) => {
    const own = series[number];
    const counts = fromOne ? own.at.step.map((step) => step + 1) : own.at[over];
    const placed = (_, at) => counts[at] !== null && (!logX || counts[at] > 0);
    const [x, values] = [counts, span > 1 ? smoothed(own, 1 - 1 / span) : own.values].map((one) => one.filter(placed));
    const places = logX ? x.map(Math.log10) : x;
    const kept = x.length > 2 * parts ? visible(places, values, zoom || [places[0], places.at(-1)], parts) : [...x.keys()];
    return {
      x: kept.map((at) => x[at]),
      y: kept.map((at) => values[at]),
      meta: ids[run],
      text: `${plain(labels[number])}<br>${plain(ids[run])}, ${states[run]}`,
      hoverinfo: "x+y+text",
      mode: x.length === 1 ? "markers" : "lines",
      opacity: drawn.some(standsOut) && !standsOut(run) ? 0.4 : 1,
      line: {
        color: colour?.colours[colour.at[run]] ?? "#0072b2",
        width: standsOut(run) ? 2.2 : drawn.length > 20 ? 1 : 1.6,
        simplify: false,
      },
    };
  });
  const which = states.includes("running") ? "running or best" : "best";
  const capped = matching.length > MAX_DRAWN ? `; the ${MAX_DRAWN} ${which} are drawn` : "";
  const unknown = words.find((word) => word.unknown)?.unknown;
  const empty = drawn.length && !series.some((one) => one.values.length) ? ` None has a curve of ${metric}.` : "";
  byId("shown").textContent = unknown ? `The filter takes varied keys and states, and ${unknown} is neither.` : `${matching.length.toLocaleString("en")} of ${logged.length.toLocaleString("en")} runs${capped}.${empty}`;
  showLegend(colour);
  // A zoom outlasts a change of filter, but not a change of what its axis means.
  await draw(byId("curve-plot"), traces, {
    xaxis: {
      title: { text: fromOne ? "steps finished" : plain(new Map(overs).get(over)) },
      uirevision: meaning,
      type: logX ? "log" : "linear",
      ...(zoom ? { range: zoom, autorange: false } : { autorange: true }),
    },
    yaxis: {
      title: { text: plain(metric) + (span > 1 ? `, smoothed over about ${span} values` : "") },
      type: logY ? "log" : "linear",
      uirevision: `${metric} ${logY}`,
    },
  }, ["autosize", "autoScale2d"]); // after a redraw, "reset" would go back to the zoomed view
});

// Fills a list, and picks what the reader chose, or else `usual`. An unchanged list is left alone, as it may be open.
function offer(id, options, usual) {
  const list = byId(id), values = options.map(([value]) => value);
  if (String([...list.options].map((option) => option.value)) !== String(values)) {
    list.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  }
  const chosen = [recalled(id), usual].find((value) => values.includes(value)) ?? values[0];
  if (list.value !== chosen) list.value = chosen;
  list.parentNode.hidden = !options.length;
}

async function explore(data) {
  const { metrics, overs, axes, over, colour, caption } = explorer = data;
  const example = axes.slice(0, 2).map((axis, at) => `${axis.short}=${axis.values.slice(at - 2).join(",")}`);
  byId("filter").placeholder = `${example.join(" ")} done`.trim();
  byId("curve-caption").textContent = caption;
  offer("metric", metrics.map((name) => [name, name]));
  offer("over", overs, over);
  offer("colour", axes.map(({ name }) => [name, name]), colour);
  const plot = byId("curve-plot");
  if (plot.layout) return drawCurves();

  for (const input of document.querySelectorAll(".controls input")) {
    if (input.type === "checkbox") input.checked = Boolean(recalled(input.id));
    else input.value = recalled(input.id) ?? input.defaultValue;
  }
  let waiting;
  const redraw = () => {
    clearTimeout(waiting);
    waiting = setTimeout(drawCurves, 120);
  };
  document.querySelector(".controls").addEventListener("input", ({ target }) => {
    remember(target.id, target.type === "checkbox" ? target.checked && "on" : target.value);
    redraw();
  });
  await drawCurves();
  plot.on("plotly_relayout", redraw);
}
