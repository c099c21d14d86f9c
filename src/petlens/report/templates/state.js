// What the whole page shares: a point, the chosen regions, a frame and a dose. Every part redraws from that alone.
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const dataOf = (element) => JSON.parse(element.querySelector(":scope > script").textContent);
const bytesOf = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
const shared = JSON.parse(document.getElementById("shared").textContent);
const state = { point: shared.point, regions: [], row: null, frame: 0, dose: 0 };
const redraws = [];

async function inflate(text) {
  const stream = new Blob([bytesOf(text)]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

function change(changes = {}) {
  Object.assign(state, changes);
  redraws.forEach((redraw) => redraw());
}

// The position of the control in an element's section, if that has one.
const stepOf = (element) => state[element.closest("section").dataset.control];
const colourOf = (place) => shared.colours[place % (shared.colours.length - 1)];

function choose(regions, adding, more = {}) {
  const point = regions.length ? { point: shared.atlas.places[regions[0]] } : {};
  change({ regions: [...new Set([...(adding ? state.regions : []), ...regions])], row: null, ...point, ...more });
}

function setUpControl(control) {
  const { kind, start } = control.dataset, labels = dataOf(control), slider = control.querySelector("input");
  const go = (step) => change({ [kind]: Math.min(Math.max(step, 0), labels.length - 1) });
  state[kind] = Number(start);
  slider.addEventListener("input", () => go(Number(slider.value)));
  all("button", control).forEach((button) => button.addEventListener("click", () => go(state[kind] + Number(button.dataset.step))));
  redraws.push(() => {
    slider.value = state[kind];
    control.querySelector("output").textContent = labels[state[kind]];
  });
}

function setUpVerdict(verdict) {
  const texts = JSON.parse(verdict.dataset.texts);
  redraws.push(() => { verdict.textContent = texts[state[verdict.dataset.kind]]; });
}

function setUpChosen(list) {
  redraws.push(() => list.replaceChildren(...state.regions.map((region, place) => {
    const item = document.createElement("li"), button = item.appendChild(document.createElement("button"));
    button.textContent = `${shared.atlas.names[region]} ×`;
    button.style.borderColor = colourOf(place);
    button.addEventListener("click", () => change({ regions: state.regions.filter((other) => other !== region), row: null }));
    return item;
  })));
}

function setUpCopying(button) {
  button.addEventListener("click", async () => {
    const methods = document.querySelector(".methods");
    getSelection().selectAllChildren(methods);
    button.textContent = await navigator.clipboard.writeText(methods.innerText).then(() => "Copied", () => "Selected: now copy it");
  });
}

async function start() {
  all(".control").forEach(setUpControl);
  all("[data-texts]").forEach(setUpVerdict);
  all(".chosen").forEach(setUpChosen);
  all(".table").forEach(setUpTable);
  all(".copy").forEach(setUpCopying);
  await Promise.all([setUpViewers(), setUpCharts()]);
  addEventListener("pageshow", () => change());  // after Back, a browser may have put its own values in the controls
  change();
  document.body.dataset.ready = "";
}
