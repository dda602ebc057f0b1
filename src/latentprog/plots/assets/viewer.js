// The run viewer. Runs' text enters the page only as text nodes, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("examples").textContent);
const transcript = byId("transcript");
const LONGEST_OPEN_OUTPUT = 600; // characters
const isLabelledBefore = byId("viewer").dataset.timing === "next_step";
const MOST_STEP_NUMBERS = 25;
const [ORANGE, BLUE, PURPLE] = ["240 176 64", "96 174 226", "190 140 220"];

// The step's article and timeline button, and the span of each of its rows.
let views = [];

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const shade = (p) => `rgb(${p < 0.5 ? ORANGE : BLUE} / ${Math.abs(2 * p - 1)})`;
const labelClass = (label) => `label ${label === null ? "unknown" : label ? "yes" : "no"}`;
const chosenRun = () => runs[byId("run").selectedIndex];

function folded(title, text) {
  const summary = element("summary", "", `${title}, ${text.length.toLocaleString("en")} characters`);
  const details = element("details", "", summary, element("pre", "", text));
  details.open = text.length <= LONGEST_OPEN_OUTPUT;
  return details;
}

function stepView(step, index, numberEvery) {
  const rows = [...step.attention, ...step.probabilities].find((values) => values)?.length ?? 0;
  const heading = element("h3");
  const written = element("pre", "written");
  const article = element("article", "step", heading, written);
  let spans = [];
  if (step.pieces.length >= Math.max(rows, 2) && step.pieces.some((piece) => piece)) {
    spans = step.pieces.slice(0, rows).map((text) => written.appendChild(element("span", "", text)));
    written.append(step.pieces.slice(rows).join(""));
  } else {
    // Nothing says which text each row read, so the rows stand apart as cells.
    written.append(step.pieces.join(""));
    const cells = article.appendChild(element("div", "cells"));
    spans = Array.from({ length: rows }, () => cells.appendChild(element("span")));
  }
  // The output answers the step's edit, so it belongs with the label after the step.
  const after = article.appendChild(element("p", "after"));
  if (step.output) article.append(folded("Tool output", step.output));

  const swatch = element("i");
  const number = element("span", "", index % numberEvery ? "" : String(index));
  const edit = element("span", "edit", step.is_edit ? "◆" : "");
  const button = element("button", "", number, edit, swatch);
  button.onclick = () => transcript.scrollTo({ top: article.offsetTop });
  return { article, heading, after, spans, button, swatch };
}

function showRun() {
  const run = chosenRun();
  const numberEvery = 5 * Math.ceil(run.steps.length / MOST_STEP_NUMBERS / 5);
  const isShort = run.steps.length <= MOST_STEP_NUMBERS;
  views = run.steps.map((step, index) => stepView(step, index, isShort ? 1 : numberEvery));
  const opening = element("article", "", element("h3", "", `Task ${run.task_id}`));
  if (run.prompt) opening.append(folded("Prompt", run.prompt));
  transcript.replaceChildren(opening, ...views.map((view) => view.article));
  byId("steps").replaceChildren(...views.map((view) => view.button));
  showProperty();
  transcript.scrollTop = 0;
  markStepsInView();
}

function showProperty() {
  const property = byId("property").selectedIndex;
  const { steps, final_labels } = chosenRun();
  steps.forEach((step, index) => {
    const { heading, after, spans, button, swatch } = views[index];
    const values = step.probabilities[property] ?? [];
    const label = step.labels[property];
    const shares = step.attention[property];
    const most = shares?.reduce((a, b) => Math.max(a, b), 0);
    spans.forEach((span, row) => {
      const [colour, title] = shares
        ? [`rgb(${PURPLE} / ${shares[row] / most})`, `attention ${shares[row].toFixed(3)}`]
        : row < values.length
          ? [shade(values[row]), values[row].toFixed(3)]
          : ["", ""];
      span.style.backgroundColor = colour;
      span.title = title;
    });
    const next = (steps[index + 1]?.labels ?? final_labels)[property];
    const left = isLabelledBefore ? next : label;
    after.replaceChildren(element("i", labelClass(left)), `After this step: label ${left ?? "unknown"}`);
    const facts = [`${isLabelledBefore ? "before" : "after"} this step: label ${label ?? "unknown"}`];
    if (values.length) facts.push(`mean probability ${mean(values).toFixed(2)}`);
    if (step.is_edit) facts.push("◆ edit");
    const detail = element("span", "", ` · ${facts.join(" · ")}`);
    heading.replaceChildren(element("i", labelClass(label)), `Step ${index}`, detail);
    swatch.className = labelClass(label);
    button.title = button.ariaLabel = heading.textContent;
  });
  const readings = steps.map((step) => step.probabilities[property]);
  const hasProbe = readings.some((values) => values);
  byId("status").textContent = hasProbe ? "" : "This property has no probe to read this run.";
  drawProbabilities(readings.map((values) => values ?? []));
}

// Across is probability and down is time: a dot for each row, and a line through the steps' means.
function drawProbabilities(readings) {
  let [dots, line] = ["", ""];
  readings.forEach((values, step) => {
    values.forEach((p, row) => (dots += `M${p} ${step + (row + 0.5) / values.length}h0`));
    if (values.length) line += `${readings[step - 1]?.length ? "L" : "M"}${mean(values)} ${step}v1`;
  });
  document.querySelector("#chart svg").setAttribute("viewBox", `0 0 1 ${readings.length}`);
  byId("chance").setAttribute("d", `M0.5 0V${readings.length}`);
  byId("rows").setAttribute("d", dots);
  byId("means").setAttribute("d", line);
}

function markStepsInView() {
  const [top, bottom] = [transcript.scrollTop, transcript.scrollTop + transcript.clientHeight];
  const isInView = views.map(
    ({ article }) => article.offsetTop < bottom && article.offsetTop + article.offsetHeight > top + 1,
  );
  views.forEach(({ button }, index) => button.classList.toggle("in-view", isInView[index]));
}

const scale = "attends" in byId("scale").dataset ? `white, rgb(${PURPLE})` : `${shade(0)}, white, ${shade(1)}`;
byId("scale").style.background = `linear-gradient(to right, ${scale})`;
byId("run").onchange = showRun;
byId("property").onchange = showProperty;
transcript.onscroll = markStepsInView;
showRun();
