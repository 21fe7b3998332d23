"use strict";
// Keeps the page's sections up to date. The server renders them; only those in or near the window are asked for.

const PAUSE_MS = 300; // between updates, to leave the cores to the runs
const RETRY_MS = 2000;
const sections = new Map([...document.querySelectorAll("[data-section]")].map((one) => [one.dataset.section, one]));
const digests = new Map(); // of what each section shows
const fetched = new Map(); // by run id: its curve, and what that was asked with
const sleep = (ms) => new Promise((resume) => setTimeout(resume, ms));
const next = (target, event) => new Promise((resume) => target.addEventListener(event, resume, { once: true }));
let stamp = "", released = null;

function addressOf(path) {
  const address = new URL(path, location);
  for (const name of ["token", "sweep"]) {
    if (recalled(name) && !address.searchParams.has(name)) address.searchParams.set(name, recalled(name));
  }
  return address.href;
}

async function ask(path, body) {
  const response = await fetch(addressOf(path), body && { method: "POST", body: JSON.stringify(body) }).catch(() => {
    throw new Error("`sweeper ui` does not answer, so this page is out of date.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

// Makes an element's children like another's, in place. So what is open, scrolled, selected or being clicked stays so.
function patch(shown, fresh) {
  const wanted = [...fresh.childNodes];
  while (shown.childNodes.length > wanted.length) shown.lastChild.remove();
  for (const [at, node] of wanted.entries()) {
    const old = shown.childNodes[at];
    if (!old) shown.append(node);
    else if (old.nodeName !== node.nodeName || old.id !== node.id || isDrawn(old) !== isDrawn(node)) old.replaceWith(node);
    else if (node.nodeType !== Node.ELEMENT_NODE) {
      if (old.data !== node.data) old.data = node.data;
    } else if (!isDrawn(old) && !old.isEqualNode(node)) {
      for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
        if (name === "open" || old.getAttribute(name) === node.getAttribute(name)) continue;
        if (node.hasAttribute(name)) old.setAttribute(name, node.getAttribute(name));
        else old.removeAttribute(name);
      }
      patch(old, node);
    }
  }
}

function isDrawn(node) {
  return node.hasAttribute?.("data-drawn");
}

function showHtml(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  for (const link of template.content.querySelectorAll("[data-href]")) link.href = addressOf(link.dataset.href);
  for (const image of template.content.querySelectorAll("[data-src]")) image.src = addressOf(image.dataset.src);
  for (const row of template.content.querySelectorAll("tr[data-run]")) row.tabIndex = 0;
  sortTables(template.content);
  const log = element.querySelector("#log");
  const follows = !log || log.scrollTop + log.clientHeight > log.scrollHeight - 20;
  if (!follows) return false; // the reader has scrolled back, and the lines would move away
  const plots = [...element.querySelectorAll(".js-plotly-plot")];
  patch(element, template.content);
  for (const plot of plots) if (!plot.isConnected) Plotly.purge(plot);
  element.classList.remove("pending");
  element.querySelector("#log")?.scrollTo(0, 1e9);
  return true;
}

function isNear(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return top < innerHeight + 200 && bottom > -200;
}

// Brings these sections up to date, and returns the stamp of the folder that they show.
async function show(names) {
  const run = recalled("run") ?? "";
  const shown = Object.fromEntries(names.map((name) => [name, digests.get(name) ?? ""]));
  const answer = await (await ask("sections", { shown, run })).json();
  await released;
  const changed = Object.entries(answer.sections).filter(([name]) => !isInPanel(name) || run === recalled("run"));
  for (const [name, [digest, { html }]] of changed) {
    if (showHtml(sections.get(name), html)) digests.set(name, digest);
  }
  for (const [name, [, { data }]] of changed) {
    if (!Object.keys(data).length) continue;
    if (!window.Plotly) await next(byId("plotly"), "load");
    await drawData(data).catch((error) => {
      digests.delete(name);
      throw error;
    });
  }
  for (const plot of document.querySelectorAll("[data-plots].js-plotly-plot")) {
    plot.removeAllListeners("plotly_click");
    plot.on("plotly_click", ({ points }) => points[0].customdata && openRun(points[0].customdata));
  }
  const grows = names.includes("curves") && byId("curve-plot") && explorer.states.includes("running");
  if (grows && !answer.sections.curves) await drawCurves();
  return answer.stamp;
}

const isInPanel = (name) => ["run", "log"].includes(name);
const FIRST = ["status", "best", "curves", "now", "run", "log", "sweeps"];

const update = oneAtATime(async () => {
  try {
    const stamps = [], left = new Set(sections.keys());
    const isWanted = (name) => name === "status" || (isInPanel(name) ? recalled("run") : isNear(sections.get(name)));
    // A section that turns out to be empty brings the next ones near.
    for (let wanted; (wanted = [...left].filter(isWanted)).length;) {
      const first = wanted.filter((name) => FIRST.includes(name));
      const names = first.length ? first : wanted;
      stamps.push(await show(names));
      for (const name of names) left.delete(name);
    }
    stamp = stamps.includes("") ? "" : stamps[0];
    byId("trouble").hidden = true;
    document.body.classList.add("drawn");
  } catch (error) {
    stamp = "";
    Object.assign(byId("trouble"), { hidden: false, textContent: error.message });
    await sleep(RETRY_MS);
  }
});

async function keepUp() {
  for (;;) {
    if (document.hidden) await next(document, "visibilitychange");
    await update();
    await sleep(PAUSE_MS);
    if (stamp) await ask(`wait?stamp=${stamp}`).catch(() => {});
  }
}

seriesOf = async (runs, metric, over, window) => {
  const { ids, states, versions } = explorer;
  const points = runs.length > 30 ? 600 : 6000;
  const terms = (run) => JSON.stringify([versions[run], metric, over, points, window]);
  const stale = runs.filter((run) => states[run] === "running" || fetched.get(ids[run])?.terms !== terms(run));
  if (stale.length) {
    const found = await (await ask("series", { runs: stale.map((run) => ids[run]), metric, over, points, window })).json();
    for (const run of stale) {
      const fresh = { values: [], at: { step: [], [over]: [] }, ...found[ids[run]], terms: terms(run) };
      // Keeping the very same object tells drawCurves that there is nothing new.
      if (JSON.stringify(fresh) !== JSON.stringify(fetched.get(ids[run]))) fetched.set(ids[run], fresh);
    }
  }
  await released;
  return runs.map((run) => fetched.get(ids[run]));
};

function openRun(id) {
  const wasOpen = !byId("panel").hidden;
  remember("run", id);
  byId("panel").hidden = !id;
  for (const name of ["run", "log"]) {
    digests.delete(name);
    sections.get(name).replaceChildren();
  }
  if (id && !wasOpen) byId("panel").focus();
  update().then(() => byId("curve-plot") && drawCurves());
}

// Returns the run whose line passes nearest to a click. plotly.js itself knows only the points.
function runAt(plot, { clientX, clientY }) {
  const { left, top } = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const { xaxis, yaxis } = plot._fullLayout;
  let nearest, least = 8;
  for (const { x, y, meta } of plot.data) {
    const points = x.map((_, at) => [left + xaxis.d2p(x[at]) - clientX, top + yaxis.d2p(y[at]) - clientY]);
    for (const [at, [x0, y0]] of points.entries()) {
      const [x1, y1] = points[at + 1] ?? [x0, y0];
      const [dx, dy] = [x1 - x0, y1 - y0];
      const along = Math.min(1, Math.max(0, -(x0 * dx + y0 * dy) / (dx * dx + dy * dy) || 0));
      const distance = Math.hypot(x0 + along * dx, y0 + along * dy);
      if (distance <= least) [nearest, least] = [meta, distance];
    }
  }
  return nearest;
}

function confirmSteering({ command, runs, question }, action) {
  const [answer, yes, no] = ["answer", "yes", "no"].map(byId);
  [byId("question").textContent, yes.textContent, no.textContent] = [question, action, "Cancel"];
  [answer.hidden, yes.hidden] = [true, false];
  no.onclick = () => byId("confirm").close();
  yes.onclick = async () => {
    [answer.hidden, yes.hidden] = [false, true];
    [answer.textContent, no.textContent] = ["Working…", "Close"];
    const said = ask("steer", { command, runs: runs.split(" ") }).then((response) => response.text());
    answer.textContent = await said.catch((error) => error.message);
  };
  byId("confirm").showModal();
}

let clicked;
document.addEventListener("click", (event) => {
  const { target } = event;
  const [button, row] = [target.closest("[data-command]"), target.closest("[data-run]")];
  if (button) confirmSteering(button.dataset, button.textContent);
  else if (row || target.id === "close") {
    event.preventDefault();
    openRun(row?.dataset.run);
  } else if (target.matches("#curve-plot .nsewdrag")) {
    clearTimeout(clicked); // a double click zooms out, and opens nothing
    const run = event.detail < 2 && runAt(byId("curve-plot"), event);
    if (run) clicked = setTimeout(openRun, 250, run);
  }
});

document.addEventListener("keydown", ({ key, target }) => {
  if (key === "Enter" && target.matches("tr[data-run]")) openRun(target.dataset.run);
  if (key === "Escape" && !byId("confirm").open && recalled("run")) openRun(null);
});

// Nothing is redrawn under a pressed button, or a drag to zoom would be lost, and a click land on another row.
document.addEventListener("pointerdown", ({ target }) => {
  if (!target.closest(".plot, [data-run], [data-command]")) return;
  released = Promise.race([next(window, "pointerup"), next(window, "pointercancel"), sleep(10_000)]).then(() => sleep(0));
}, true);

let scrolled;
for (const event of ["scroll", "resize"]) {
  addEventListener(event, () => {
    clearTimeout(scrolled);
    scrolled = setTimeout(update, 80);
  }, true); // the log's scrolling too
}
byId("panel").hidden = !recalled("run");
keepUp();
