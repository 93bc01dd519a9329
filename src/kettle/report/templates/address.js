
// Sort and filters live in the address, such as ?episodes.outcome=failed&episodes.sort=-speedup.
const placeOf = (element) => element.closest("[id]").id;
const keyOf = (control) => `${placeOf(control)}.${control.dataset.filter ?? "search"}`;
const nameOf = (header) => header.dataset.key ?? header.textContent.toLowerCase().match(/\S+/g).join(" ");

function remember(key, value) {
  const address = new URL(location);
  if (value) address.searchParams.set(key, value);
  else address.searchParams.delete(key);
  history.replaceState(null, "", address);
}

function recall() {
  const query = new URLSearchParams(location.search);
  for (const control of all(".controls :is(input, select)")) {
    const value = query.get(keyOf(control));
    if (value === null) continue;
    if (control.type === "radio") control.checked ||= control.value === value;
    else if (!control.options || [...control.options].some((option) => option.value === value)) control.value = value;
  }
  for (const header of all("th[data-sort]")) {
    const value = query.get(`${placeOf(header)}.sort`);
    if (value === nameOf(header)) sortBy(header, "ascending");
    else if (value === `-${nameOf(header)}`) sortBy(header, "descending");
  }
  enableControls();
}

on("input", ".controls :is(input, select)", (control) => remember(keyOf(control), control.value));
on("click", "th[aria-sort]", (header) => {
  const sign = header.getAttribute("aria-sort") === "descending" ? "-" : "";
  remember(`${placeOf(header)}.sort`, sign + nameOf(header));
});
recall();
