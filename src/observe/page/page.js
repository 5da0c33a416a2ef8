"use strict";
// Everything from the daemon enters the page as a text node, never as markup.

const SVG = "http://www.w3.org/2000/svg";
const CHART_SECONDS = 120;
const ROLES = { active: "Active", standby: "Standby, reading the regions' markers", connecting: "Connecting", stopping: "Stopping" };
const INCIDENT_STATES = { recovery: "good", trouble: "bad", gap: "bad", rollback: "bad" };

function element(tag, attributes, ...children) {
  const drawn = ["svg", "polyline", "polygon"].includes(tag);
  const node = drawn ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

// What has not changed is left alone, so that text can be selected and copied.
function reconcile(parent, fresh) {
  fresh.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) reconcile(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

function show(id, ...children) {
  reconcile(document.getElementById(id), [...element("div", {}, ...children).childNodes]);
}

const known = (value, format) => (value === null || value === undefined ? "–" : format(value));
const count = (value) => known(value, (number) => number.toLocaleString("en"));
const position = (value) => element("code", {}, value ?? "–");
const since = (time) => (Date.now() - Date.parse(time)) / 1000;
const badge = (state, text) => element("span", { class: "badge", "data-state": state }, text);
const faint = (text) => element("p", { class: "faint" }, text);

function size(value) {
  return known(value, (bytes) => {
    const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
    return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
  });
}

function duration(value) {
  return known(value, (seconds) => {
    if (seconds < 10) return `${Number(Math.max(seconds, 0).toFixed(1))} s`;
    const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]].find(([length]) => seconds >= 2 * length);
    return `${Math.floor(seconds / length)} ${unit}`;
  });
}

function clock(time) {
  const day = since(time) > 20 * 3600 ? { month: "short", day: "numeric" } : {};
  return new Date(time).toLocaleTimeString([], { ...day, hourCycle: "h23", hour: "2-digit", minute: "2-digit", second: "2-digit" });
}

function facts(rows) {
  return element("dl", {}, rows.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

function table(headings, rows) {
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, headings ? row("th", headings) : null, rows.map((cells) => row("td", cells)));
}

function cause(failure) {
  return element("div", { class: "cause" }, failure.cause, failure.fix ? element("pre", {}, `fix: ${failure.fix}`) : null);
}

function chart(label, now, values, floor, format) {
  const peak = Math.max(now ?? 0, ...values);
  const first = CHART_SECONDS - values.length;
  const line = values.map((value, index) => `${first + index},${(1 - value / Math.max(peak, floor)).toFixed(3)}`).join(" ");
  const drawing = { viewBox: `0 0 ${CHART_SECONDS - 1} 1`, preserveAspectRatio: "none", role: "img", "aria-label": `${label}, last two minutes` };
  return element("figure", {},
    element("figcaption", {}, element("span", {}, label), element("span", {}, values.length ? `2 min peak ${format(peak)}` : "")),
    element("b", {}, format(now)),
    element("svg", drawing,
      element("polygon", { points: `${first},1 ${line} ${CHART_SECONDS - 1},1` }),
      element("polyline", { points: line })));
}

function regionCard(region) {
  const history = region.history ?? [];
  const counts = region.counts ?? {};
  const state = region.fresh ? "good" : "bad";
  return element("section", { "data-state": state },
    element("div", { class: "title" }, element("h2", {}, region.name), badge(state, region.fresh ? "Fresh" : "Not fresh")),
    faint(region.address),
    element("div", { class: "charts" },
      chart("Lag", region.lag_seconds, history.map((point) => point.lag_seconds), 2, duration),
      chart("Keys/s", history.at(-1)?.keys, history.map((point) => point.keys), 10, count)),
    facts([
      ["Deleted up to", [position(region.deleted), region.lag_bytes ? ` (${size(region.lag_bytes)} behind)` : null]],
      ["Keys sent", count(counts.keys_sent)],
      ["Removed", [count(counts.keys_removed), region.counts ? ` (${count(counts.keys_removed_by_sweep)} by the sweep)` : null]],
      ["Purges", count(counts.purges)],
      ["Errors", count(counts.errors)],
    ]),
    element("div", {}, region.causes.map(cause)));
}

function showPostgres(postgres) {
  const synchronous = { cause: "synchronous_standby_names matches this daemon", fix: "name the real standbys in it" };
  show("postgres", facts([
    ["Primary", postgres.address],
    ["Slot", postgres.slot],
    ["WAL flushed", position(postgres.flushed)],
    ["Slot confirmed", position(postgres.confirmed)],
    ["WAL retained", size(postgres.retained_wal_bytes)],
  ]), postgres.counted_as_synchronous ? cause(synchronous) : null);
}

function showJournal(journal) {
  show("journal", facts([
    ["Reaches back", known(journal.oldest_at, (time) => `${duration(since(time))}, to ${clock(time)}`)],
    ["From", position(journal.from)],
    ["To", position(journal.to)],
    ["Journal", `${size(journal.bytes)} of ${size(journal.max_bytes)}`],
  ]), journal.trouble ? cause(journal.trouble) : null);
}

function showRules(tables) {
  show("rules", table(["Table", "Templates", "Rows", "Keys"], tables.map((entry) => [
    [entry.name, " ", entry.uncovered ? badge("bad", "Not covered") : null],
    entry.rules.map((rule) => element("code", {}, rule)),
    count(entry.rows),
    count(entry.keys),
  ])));
}

function showIncidents(incidents) {
  const rows = incidents.map((incident) => [
    element("time", { class: "faint", title: incident.at }, clock(incident.at)),
    badge(INCIDENT_STATES[incident.kind] ?? "plain", incident.kind),
    [incident.region === null ? null : element("b", {}, `${incident.region} `), incident.cause],
  ]);
  show("incidents", rows.length ? table(null, rows) : faint("None since the daemon started."));
}

function showVerdict(state, text) {
  if (document.title === `${text} · pgsqueal`) return;
  document.title = `${text} · pgsqueal`;
  document.body.dataset.state = state;
  show("verdict", text);
  const dot = `<svg xmlns="${SVG}" viewBox="0 0 2 2"><circle cx="1" cy="1" r="1" fill="${getComputedStyle(document.getElementById("verdict")).color}"/></svg>`;
  document.getElementById("icon").href = `data:image/svg+xml,${encodeURIComponent(dot)}`;
}

function render(status) {
  const stale = status.regions.filter((region) => !region.fresh);
  if (stale.length === 0) showVerdict("good", "Every region is fresh");
  else if (stale.length === 1) showVerdict("bad", `Region ${stale[0].name} is not fresh`);
  else showVerdict("bad", `${stale.length} of ${status.regions.length} regions are not fresh`);
  show("instance", `${ROLES[status.role]} · up ${duration(since(status.started_at))}`);
  show("version", status.version);
  show("causes", status.causes.map(cause));
  show("regions", status.regions.map(regionCard));
  showPostgres(status.postgres);
  showJournal(status.journal);
  showRules(status.tables);
  showIncidents(status.incidents);
}

let answered = null;

async function refresh() {
  try {
    const response = await fetch("status?history", { signal: AbortSignal.timeout(5000) });
    render(await response.json());
    answered = new Date().toISOString();
  } catch {
    showVerdict("unknown", "The daemon does not answer");
    show("instance", answered ? `What follows is from ${clock(answered)}.` : "");
  }
  setTimeout(refresh, 1000);
}

refresh();
