// Names come from files and from trainers, so they only ever become text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const count = (value) => Math.round(value).toLocaleString("en");
const plural = (number, word) => `${count(number)} ${word}${number === 1 ? "" : "s"}`;

function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? units.at(-1);
  return `${(seconds / size).toFixed(seconds < 10 * size ? 1 : 0)} ${unit}`;
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const cell = (content, className = "") => element("td", className, content);

function bar(share) {
  const filled = element("div", "");
  filled.style.width = `${100 * share}%`;
  return cell(element("div", "bar", filled));
}

function fill(id, rows, whenEmpty) {
  const body = byId(id).tBodies[0];
  const focused = document.activeElement.dataset.trainer;
  const shown = rows.length ? rows : [[Object.assign(cell(whenEmpty, "faint"), { colSpan: 9 })]];
  body.replaceChildren(...shown.map((cells) => element("tr", "", ...cells)));
  if (focused) body.querySelector(`[data-trainer="${focused}"]`)?.focus();
}

function drawChart(rates) {
  const peak = Math.max(1, ...rates);
  const step = 2 * 10 ** Math.floor(Math.log10(peak) - 0.3);
  const top = Math.ceil(peak / step) * step;
  const points = rates.map((rate, n) => `${50 + (510 * n) / Math.max(1, rates.length - 1)} ${230 - (220 * rate) / top}`);
  byId("line").setAttribute("d", points.length ? `M${points.join("L")}` : "");
  byId("area").setAttribute("d", points.length ? `M50 230L${points.join("L")}V230Z` : "");
  const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
  byId("top").textContent = short.format(top);
  byId("middle").textContent = short.format(top / 2);
  byId("span").textContent = `samples a second, last ${duration(Math.max(1, rates.length))}`;
}

function showBatch(trainer) {
  const [caption, picture] = byId("batch").children;
  caption.textContent = "Computing the batch again…";
  picture.onload = () => (caption.textContent = `The batch last sent to ${trainer.name}`);
  picture.onerror = () => (caption.textContent = `No batch of ${trainer.name} can be shown.`);
  picture.src = `batches/${trainer.number}.png?${Date.now()}`;
  byId("batch").hidden = false;
}

function trainerRow(trainer) {
  const button = element("button", "", "Show batch");
  button.dataset.trainer = trainer.number;
  button.onclick = () => showBatch(trainer);
  const passes = trainer.passes ?? 0;
  return [
    cell(trainer.name),
    cell(trainer.dataset),
    cell(trainer.pipeline.join(", ") || "none", "faint"),
    bar(passes % 1),
    cell(`pass ${count(Math.floor(passes))}, ${Math.floor(100 * (passes % 1))}%`),
    cell(count(trainer.rate), "number"),
    cell(button, "number"),
  ];
}

function show(status) {
  const recent = status.rates.slice(-3);
  const mean = (column) => recent.reduce((sum, rate) => sum + rate[column], 0) / (recent.length || 1);
  const texts = {
    about: `version ${status.version} · up ${duration(status.uptime)}`,
    samples: count(mean(0)),
    bytes: `${bytes(mean(1))} a second`,
    count: count(status.trainers.length),
    workers: `${plural(status.workers, "worker")}, ${plural(status.restarts, "restart")}`,
    cache: status.cache.budget ? bytes(status.cache.bytes) : "off",
    hits: `of ${bytes(status.cache.budget)} · ${Math.round(100 * status.cache.hits)}% hits` + (status.cache.disk ? ` · ${bytes(status.cache.disk)} on disk` : ""),
    buffers: bytes(status.memory.buffers),
    budget: `of ${bytes(status.memory.budget)}`,
  };
  for (const [id, text] of Object.entries(texts)) byId(id).textContent = text;
  drawChart(status.rates.map(([samples]) => samples));

  const stages = Object.entries(status.stages);
  const working = stages.filter(([name]) => name !== "queue").reduce((sum, [, [wall]]) => sum + wall, 0);
  const perSample = (seconds) => cell(duration(seconds / (status.computed || 1)), "number");
  const stageRow = ([name, [wall, cpu]]) => [cell(name), name === "queue" ? cell("") : bar(wall / working), perSample(wall), perSample(cpu)];
  const rank = ([name, [wall]]) => (name === "queue" ? -1 : wall);
  fill("stages", stages.sort((a, b) => rank(b) - rank(a)).map(stageRow), "Nothing has been computed yet.");
  fill("trainers", status.trainers.map(trainerRow), "No trainer is connected.");
  fill("datasets", [
    ...status.datasets.map((each) => [cell(each.name), cell(each.format, "faint"), cell(count(each.samples), "number"), cell(each.classes ? count(each.classes) : "–", "number")]),
    ...Object.entries(status.problems).map(([name, why]) => [cell(name), Object.assign(cell(why, "warning"), { colSpan: 3 })]),
  ], "None.");
  fill("bad", status.badSamples.toReversed().map((cause) => [cell(cause, "warning")]), "None.");
}

async function refresh() {
  try {
    const response = await fetch("status.json");
    if (!response.ok) throw new Error(response.statusText);
    show(await response.json());
    byId("about").className = "";
  } catch (error) {
    Object.assign(byId("about"), { textContent: `The server does not answer: ${error.message}`, className: "warning" });
  }
  setTimeout(refresh, 1000);
}

refresh();
