// Pages read fully without a script, so the controls that need one start hidden.
"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];

function on(event, selector, action) {
  document.addEventListener(event, ({ target }) => {
    const element = target.closest?.(selector);
    if (element) action(element);
  });
}

on("click", "#unfold", (button) => {
  const open = button.textContent === "Expand all";
  for (const fold of all("#turns details")) fold.open = open;
  button.textContent = open ? "Collapse all" : "Expand all";
});

on("click", ".copy", async (button) => {
  const kernel = button.closest(".kernel");
  const encoded = kernel.querySelector("[download]").href.split(",")[1];
  const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
  const status = kernel.querySelector("[role=status]");
  try {
    await navigator.clipboard.writeText(new TextDecoder().decode(bytes));
    status.textContent = "Copied";
  } catch {
    // Browsers keep the clipboard from pages served over plain HTTP.
    getSelection().selectAllChildren(kernel.querySelector("pre"));
    status.textContent = "Selected: copy it with the keyboard";
  }
});

// A browser takes what lies under a sticky column or heading to be in view, and leaves it there.
on("focusin", ".scroll :is(a, button)", (element) => {
  if (!element.matches(":focus-visible")) return; // a click must not move its target
  element.scrollIntoView({ block: "nearest", inline: "nearest" });
  const [box, row] = [element.closest(".scroll"), element.closest("tr")];
  const head = row.closest("table").rows[0];
  const edge = (part, side) => part.getBoundingClientRect()[side];
  const [column, room] = [row.cells[0], 6];
  if (!column.contains(element)) box.scrollLeft -= Math.max(0, edge(column, "right") + room - edge(element, "left"));
  if (row !== head) box.scrollTop -= Math.max(0, edge(head.cells[0], "bottom") + room - edge(element, "top"));
});

// Pointing at a legend's entry, or focusing it, picks its series out.
function pickOut(entry, wanted) {
  for (const part of all("[data-series]", entry.closest("figure"))) {
    part.classList.toggle("dimmed", wanted && part.dataset.series !== entry.dataset.series);
  }
}
for (const event of ["pointerover", "focusin"]) on(event, ".legend li", (it) => pickOut(it, true));
for (const event of ["pointerout", "focusout"]) on(event, ".legend li", (it) => pickOut(it, false));
