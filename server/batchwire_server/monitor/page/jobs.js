// The list of jobs, and the picture of a job's batch.
import { byId, count, duration, fillTable, keepChildren, percent, plural, setText } from "./elements.js";

export const nameOf = (job) => `Job ${job.number}: ${job.program ? `${job.program} on ` : ""}${job.dataset}`;

export function findingOf(job) {
  const cause = job.state === "waiting" ? `Bottleneck: ${job.verdict}` : job.verdict;
  return cause && `${cause[0].toUpperCase()}${cause.slice(1)}. ${job.advice}`.trim();
}

function stateOf(job) {
  if (job.waiting === null) return job.state;
  return job.state === "fed" ? `fed, waits ${percent(job.waiting)}` : `waits ${percent(job.waiting)}`;
}

function whoIs(job) {
  const others = job.trainers > 1 ? ` and ${plural(job.trainers - 1, "other")}` : "";
  const place = job.passes === null ? "" : `pass ${count(Math.floor(job.passes))}, ${Math.floor(100 * (job.passes % 1))}%`;
  const parts = [job.firstTrainer + others, job.token && `token ${job.token}`, `seed ${job.seed}`, job.pipeline.join(", ") || "no transforms", place];
  return parts.filter(Boolean).join(" · ");
}

// By place, not by name: the rows keep their ranking as the times change.
function stageRows(job) {
  const stages = Object.entries(job.stages).filter(([name]) => name !== "queue");
  const total = stages.reduce((sum, [, [wall]]) => sum + wall, 0) || 1;
  stages.sort(([, [a]], [, [b]]) => b - a);
  return stages.map(([name, [wall, cpu]], place) => [place + 1, name, ...[percent(wall / total), duration(wall), duration(cpu)].map((text) => [text, "number"])]);
}

async function showBatch(job) {
  const dialog = byId("batch");
  const [title, picture, list] = ["h2", "img", "ol"].map((tag) => dialog.querySelector(tag));
  dialog.dataset.job = job.number;
  title.textContent = "Computing the batch again…";
  picture.hidden = true;
  list.replaceChildren();
  dialog.showModal();
  try {
    const response = await fetch(`batches/${job.number}.json`, { headers: { "X-Status-Page": "1" } });
    if (!response.ok) throw new Error(await response.text());
    const sheet = await response.json();
    if (dialog.dataset.job !== String(job.number)) return;
    title.textContent = `${nameOf(job)}: the batch last sent`;
    Object.assign(picture, { src: sheet.picture, hidden: false });
    if (sheet.captions.some(Boolean)) list.append(...sheet.captions.map((textContent) => Object.assign(document.createElement("li"), { textContent })));
  } catch (error) {
    title.textContent = `No batch can be shown. ${error.message}`;
  }
}

export function showJobs(jobs) {
  const make = () => byId("job").content.firstElementChild.cloneNode(true);
  const oldestFirst = jobs.toSorted((a, b) => a.number - b.number);
  keepChildren(byId("jobs"), oldestFirst, (job) => job.number, make, (card, job) => {
    card.dataset.state = job.state;
    const texts = {
      ".state": stateOf(job),
      h3: nameOf(job),
      ".rate": job.trainers ? `${count(job.rate)} samples a second` : "",
      ".finding": findingOf(job) || "It gets its batches in time.",
      ".who": whoIs(job),
    };
    for (const [selector, text] of Object.entries(texts)) setText(card.querySelector(selector), text);
    fillTable(card.querySelector("table"), stageRows(job), "Nothing has been sent yet.");
    Object.assign(card.querySelector("button"), { onclick: () => showBatch(job), disabled: !job.trainers });
  });
}
