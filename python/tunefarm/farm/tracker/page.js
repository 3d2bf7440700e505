// Everything that peers supply goes in through textContent, so it can never become markup.
"use strict";

const MAX_ROWS = 500;
const REFRESH_MS = 1000;
let latest = null;

function element(tag, text, className = "") {
  const node = document.createElement(tag);
  node.textContent = typeof text === "number" ? text.toLocaleString() : text;
  node.className = className;
  return node;
}

const cell = (text, className) => element("td", text, className);

function duration(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.floor(seconds / 3600)} h`;
  return `${Math.floor(seconds / 86400)} days`;
}

function fill(id, items, cellsOf, whenEmpty) {
  const table = document.getElementById(id);
  const rows = items.slice(0, MAX_ROWS).map(cellsOf);
  if (items.length === 0 || items.length > MAX_ROWS) {
    const note = cell(items.length ? `and ${items.length - MAX_ROWS} more` : whenEmpty, "note");
    note.colSpan = table.tHead.rows[0].cells.length;
    rows.push([note]);
  }
  table.tBodies[0].replaceChildren(...rows.map(cells => {
    const row = document.createElement("tr");
    row.append(...cells);
    return row;
  }));
}

function render(status) {
  const count = state => status.devices.filter(device => device.state === state).length;
  const queues = Object.entries(status.queues);
  const totals = [
    ["Free", count("free")],
    ["Busy", count("busy") + count("draining")],
    ["Set aside", count("set_aside")],
    ["Requests waiting", queues.reduce((sum, [, queue]) => sum + queue.pending, 0)],
    ["Candidates a minute", status.measured_per_minute],
    ["Leases a minute", status.leases_per_minute],
  ];
  document.getElementById("totals").replaceChildren(...totals.map(([name, value]) => {
    const card = document.createElement("div");
    card.append(element("dt", name), element("dd", value));
    return card;
  }));

  fill("queues", queues, ([key, queue]) => [
    cell(key, "text"), cell(queue.total, "number"), cell(queue.free, "number"), cell(queue.pending, "number"),
  ], "No devices and no requests.");

  const wanted = document.getElementById("filter").value.trim().toLowerCase();
  const stateName = device => device.state.replace("_", " ");
  const matches = device =>
    [device.key, device.address, stateName(device), device.holder].join(" ").toLowerCase().includes(wanted);
  fill("devices", status.devices.filter(matches), device => [
    cell(device.key, "text"), cell(device.address), cell(stateName(device), `state ${device.state}`),
    cell(duration(device.seconds), "number"), cell(device.holder ?? "", "text"),
    cell(device.leases, "number"), cell(device.measured, "number"), cell(device.reason || device.about, "note"),
  ], wanted ? "No device matches." : "No devices yet. Start one with: tunefarm device --tracker HOST:PORT --key KEY");

  fill("failures", status.failures, failure => [
    cell(new Date(failure.time * 1000).toLocaleString()), cell(failure.key, "text"),
    cell(failure.address), cell(failure.reason, "text"),
  ], "None.");
}

async function refresh() {
  const line = document.getElementById("tracker");
  try {
    latest = await (await fetch("status.json", { signal: AbortSignal.timeout(5000) })).json();
    // Redrawing would take away text that someone is selecting to copy.
    if (getSelection().isCollapsed) render(latest);
    line.textContent = `${latest.tracker} · up ${duration(latest.uptime_seconds)}`;
    document.body.classList.remove("stale");
  } catch {
    line.textContent = "The tracker is not answering. Retrying…";
    document.body.classList.add("stale");
  }
  setTimeout(refresh, REFRESH_MS);
}

document.getElementById("filter").addEventListener("input", () => latest && render(latest));
refresh();
