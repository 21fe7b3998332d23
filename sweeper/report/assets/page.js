"use strict";

const byId = (id) => document.getElementById(id);
// plotly.js reads tags in every string that it shows.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// The page's address keeps what the reader has chosen, so that it outlasts a refresh.
const recalled = (name) => new URLSearchParams(location.search).get(name);

function remember(name, value) {
  const address = new URL(location);
  if (value) address.searchParams.set(name, value);
  else address.searchParams.delete(name);
  history.replaceState(null, "", address);
}

// Returns a function that runs `task`. Calls that come meanwhile are served by one more run.
function oneAtATime(task) {
  let running = Promise.resolve(), next;
  return () => next ??= running = running.catch(() => {}).then(() => {
    next = null;
    return task();
  });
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
    uirevision: "kept", // a zoom outlasts new data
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

// In a column with numbers, a cell without one (NaN, a failed run) comes last in either direction.
function sortRows(table, column, order) {
  table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
  table.querySelectorAll("th")[column]?.setAttribute("aria-sort", order);
  const collator = new Intl.Collator(undefined, { numeric: true });
  const rows = [...table.tBodies[0].rows].map((row) => {
    const cell = row.cells[column];
    return { row, number: Number(cell?.dataset.n), text: cell?.textContent };
  });
  const sign = order === "ascending" ? 1 : -1;
  rows.sort((a, b) => isNaN(a.number) - isNaN(b.number)
    || sign * (isNaN(a.number) ? collator.compare(a.text, b.text) : a.number - b.number));
  table.tBodies[0].replaceChildren(...rows.map(({ row }) => row));
}

// Sorts the tables under `root` as the reader last chose: by a column's name, after a dash if falling.
function sortTables(root) {
  for (const table of root.querySelectorAll(".sortable")) {
    const chosen = recalled(`sort-${table.id}`);
    const column = [...table.querySelectorAll("th")].findIndex((one) => one.textContent === chosen?.slice(1));
    if (column >= 0) sortRows(table, column, chosen[0] === "-" ? "descending" : "ascending");
  }
}

document.addEventListener("click", ({ target }) => {
  const heading = target.closest(".sortable th");
  if (!heading) return;
  const table = heading.closest("table");
  remember(`sort-${table.id}`, (heading.getAttribute("aria-sort") === "ascending" ? "-" : "+") + heading.textContent);
  sortTables(table.parentNode);
});

// Draws what the server made for one section or several: lists of plots by their name, and the explorer.
async function drawData({ explorer, ...plots }) {
  for (const [name, panels] of Object.entries(plots)) await drawPanels(name, panels);
  if (explorer) await explore(explorer);
}

async function showReport() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (letter) => letter.charCodeAt(0));
  sortTables(document);
  await drawData(await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json());
  document.body.classList.add("drawn");
}
