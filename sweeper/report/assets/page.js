"use strict";

const MAX_DRAWN = 300; // more lines than this are slow to draw, and cannot be told apart
const MAX_POINTS = 30000; // drawn at once; zooming in brings the others back
const byId = (id) => document.getElementById(id);
// plotly.js reads tags in every string that it shows.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

async function readData() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function draw(element, data, layout, reset = ["reset", "resetScale2d"]) {
  const axis = {
    automargin: true, zeroline: false, showline: true, linecolor: "#9aa3b1", gridcolor: "#eceef2",
    exponentformat: "power",
  };
  const logAxis = { nticks: 6, tickformat: "~g", minorloglabels: "complete" };
  const styled = (own) => ({ ...axis, ...(own.type === "log" && logAxis), ...own });
  return Plotly.react(element, data, {
    font: { family: "system-ui, sans-serif", size: 12, color: "#1c2330" },
    margin: { l: 50, r: 10, t: 8, b: 44 },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: "#fff", bordercolor: "#9aa3b1", font: { color: "#1c2330" } },
    ...layout,
    xaxis: styled(layout.xaxis),
    yaxis: styled(layout.yaxis),
  }, {
    responsive: true,
    displaylogo: false,
    doubleClick: reset[0],
    modeBarButtons: [["zoom2d", "pan2d", reset[1], "toImage"]],
  });
}

async function drawPanels(name, plots) {
  const elements = document.querySelectorAll(`[data-plots="${name}"]`);
  for (const [index, { data, layout, cells }] of plots.entries()) {
    if (cells) {
      data[0].text = data[0].z.map((row, r) => row.map((z, c) => `${cells.columns[c]}<br>${cells.rows[r]}: ${z}`));
    }
    if (layout.height) elements[index].style.height = `${layout.height}px`;
    await draw(elements[index], data, layout);
    await new Promise((resume) => setTimeout(resume)); // let the page scroll between plots
  }
}

// `width=4,8` matches those values exactly; any other word matches part of a run's label, state or id.
function matcher(term, axes) {
  const [, name, wanted] = term.match(/^([^=]+)=(.*)$/) ?? [];
  const named = [...axes.keys()].filter((a) => name && `.${axes[a].name}`.toLowerCase().endsWith(`.${name}`));
  if (!named.length) {
    return (run) => `${run.label} ${run.state}`.toLowerCase().includes(term) || run.id.startsWith(term);
  }
  const values = [wanted, ...wanted.split(",")].filter(Boolean);
  const same = (text) => values.some((value) => value === text.toLowerCase() || Number(value) === Number(text));
  return (run) => !wanted || named.some((a) => same(axes[a].values[run.at[a]]));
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

function drawCurves({ metrics, overs, axes, runs }) {
  const metric = byId("metric").selectedIndex;
  const over = byId("over").selectedIndex;
  const colour = byId("colour").selectedIndex;
  const [logX, logY] = [byId("log-x").checked, byId("log-y").checked];
  const tests = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean).map((term) => matcher(term, axes));
  const matching = runs.filter((run) => tests.every((test) => test(run)));
  const drawn = matching.slice(0, MAX_DRAWN).reverse();
  const parts = Math.floor(MAX_POINTS / 2 / drawn.length);
  const before = byId("curve-plot").layout?.xaxis;
  const meaning = `${over} ${logX}`;
  const zoom = before && !before.autorange && before.uirevision === meaning && before.range;
  const traces = drawn.map((run) => {
    const [all, ...counters] = run.series[metric];
    const counts = logX && !over ? counters[0].map((step) => step + 1) : counters[over]; // a log axis has no 0
    const placed = (_, at) => counts[at] !== null && (!logX || counts[at] > 0);
    const [x, values] = [counts.filter(placed), all.filter(placed)];
    const places = logX ? x.map(Math.log10) : x;
    const kept = x.length > 2 * parts ? visible(places, values, zoom || [places[0], places.at(-1)], parts) : [...x.keys()];
    return {
      x: kept.map((at) => x[at]),
      y: kept.map((at) => values[at]),
      text: `${plain(run.label)}<br>${run.id}, ${run.state}`,
      hoverinfo: "x+y+text",
      mode: x.length > 1 ? "lines" : "markers",
      line: {
        color: axes[colour]?.colours[run.at[colour]] ?? "#0072b2",
        width: drawn.length > 20 ? 1 : 1.6,
        simplify: false,
      },
    };
  });
  const capped = matching.length > MAX_DRAWN ? `; the best ${MAX_DRAWN} are drawn` : "";
  byId("shown").textContent = `${matching.length} of ${runs.length} runs${capped}.`;
  showLegend(axes[colour]);
  // A zoom outlasts a change of filter, but not a change of what its axis means.
  return draw(byId("curve-plot"), traces, {
    xaxis: {
      title: { text: logX && !over ? "steps finished" : plain(overs[over]) },
      uirevision: meaning,
      type: logX ? "log" : "linear",
      ...(zoom ? { range: zoom, autorange: false } : { autorange: true }),
    },
    yaxis: { title: { text: plain(metrics[metric]) }, type: logY ? "log" : "linear", uirevision: `${metric} ${logY}` },
  }, ["autosize", "autoScale2d"]); // after a redraw, "reset" would go back to the zoomed view
}

async function explore(explorer) {
  const example = explorer.axes.slice(0, 2).map(
    (axis, index) => `${axis.name.split(".").pop()}=${axis.values.slice(index - 2).join(",")}`,
  );
  byId("filter").placeholder = `${example.join(" ")} done`.trim();
  byId("colour").selectedIndex = explorer.colour_by;
  byId("over").selectedIndex = explorer.over;
  let waiting;
  const redraw = () => {
    clearTimeout(waiting);
    waiting = setTimeout(() => drawCurves(explorer), 120);
  };
  document.querySelector(".controls").addEventListener("input", redraw);
  (await drawCurves(explorer)).on("plotly_relayout", redraw);
}

// In a column with numbers, a cell without one (NaN, a failed run) comes last in either direction.
function sortBy(heading) {
  const table = heading.closest("table");
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const collator = new Intl.Collator(undefined, { numeric: true });
  const rows = [...table.tBodies[0].rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, number: Number(cell.dataset.n), text: cell.textContent };
  });
  rows.sort((a, b) => isNaN(a.number) - isNaN(b.number)
    || sign * (isNaN(a.number) ? collator.compare(a.text, b.text) : a.number - b.number));
  table.tBodies[0].replaceChildren(...rows.map(({ row }) => row));
}

async function main() {
  for (const heading of document.querySelectorAll(".sortable th")) {
    heading.addEventListener("click", () => sortBy(heading));
  }
  const { plots, explorer } = await readData();
  for (const [name, panels] of Object.entries(plots)) await drawPanels(name, panels);
  if (explorer) await explore(explorer);
  document.body.classList.add("drawn");
}

main();
