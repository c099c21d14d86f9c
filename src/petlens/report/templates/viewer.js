// Three planes through the page's point. Voxels run along the RAS axes; each image has a grid of its own.
const PLANES = [[2, 0, 1], [1, 0, 2], [0, 1, 2]];  // the axis cut, then those drawn rightward and upward
const SIDE = 320, OVER = 0.55, BORDER = [86, 180, 233], MARK = [255, 255, 255], MARK_MM = 8;
const BRAIN_MM = 140, AROUND_MM = 36;  // labels that span a brain frame the view, with its scalp

const stridesOf = ({ shape }) => [shape[1] * shape[2], shape[2], 1];
const placeIn = (grid, axis, mm) => (mm - grid.origin[axis]) / grid.voxel;

function byteAt(grid, data, point) {
  const voxel = point.map((mm, axis) => Math.round(placeIn(grid, axis, mm)));
  const inside = voxel.every((index, axis) => index >= 0 && index < grid.shape[axis]);
  return inside ? data[stridesOf(grid).reduce((sum, stride, axis) => sum + stride * voxel[axis], 0)] : 0;
}

// A plane's pixels, by the nearest voxel or, if `smooth`, between the four around where none is blank.
function sampled(grid, data, [cut, across, up], box, smooth) {
  const pixels = new Float32Array(SIDE * SIDE), strides = stridesOf(grid), [wide, high] = [strides[across], strides[up]];
  const level = Math.round(placeIn(grid, cut, state.point[cut]));
  for (let row = 0; row < SIDE && level >= 0 && level < grid.shape[cut]; row++) {
    const v = placeIn(grid, up, box.mm(up, 1 - (row + 0.5) / SIDE));
    for (let column = 0; column < SIDE && v >= 0 && v < grid.shape[up] - 1; column++) {
      const u = placeIn(grid, across, box.mm(across, (column + 0.5) / SIDE));
      if (u < 0 || u >= grid.shape[across] - 1) continue;
      const i = Math.floor(u), j = Math.floor(v), p = u - i, q = v - j, at = level * strides[cut] + i * wide + j * high;
      const a = data[at], b = data[at + wide], c = data[at + high], d = data[at + wide + high];
      pixels[row * SIDE + column] = smooth && a && b && c && d
        ? (a + p * (b - a)) * (1 - q) + (c + p * (d - c)) * q
        : q < 0.5 ? (p < 0.5 ? a : b) : (p < 0.5 ? c : d);
    }
  }
  return pixels;
}

function paint(image, pixels, layer, gain, opacity) {
  const { data } = image, colours = layer.colours;
  pixels.forEach((value, n) => {
    if (!value) return;
    const at = 4 * Math.min(Math.round(255 * gain * (value - 1) / (layer.levels - 1)), 255), share = data[4 * n + 3] ? opacity : 1;
    for (let channel = 0; channel < 3; channel++) data[4 * n + channel] += share * (colours[at + channel] - data[4 * n + channel]);
    data[4 * n + 3] = 255;
  });
}

function outline(image, pixels, colour, thick) {
  const rgba = [...colour, 255];
  for (let n = 0; n < pixels.length - SIDE; n++) {
    for (const next of [n + 1, n + SIDE]) {
      if (pixels[n] === pixels[next]) continue;
      image.data.set(rgba, 4 * n);
      if (thick) image.data.set(rgba, 4 * next);
    }
  }
}

function numberText(value, layer, digits = 3) {
  return layer.percent ? `${(100 * value).toPrecision(2) * 1}%` : (value.toPrecision(digits) * 1).toLocaleString("en", { maximumFractionDigits: 9 });
}

async function unpacked(layer) {
  return { ...layer, colours: bytesOf(layer.colours), frames: await Promise.all(layer.frames.map(inflate)) };
}

async function setUpViewer(viewer, atlas, anatomy) {
  const layers = [...await Promise.all(dataOf(viewer).map(unpacked)), ...(anatomy ? [anatomy] : [])];
  const extentMm = (grid) => grid.voxel * Math.max(...grid.shape), { origin, shape, voxel } = layers[0];
  const framed = atlas && extentMm(atlas) > BRAIN_MM ? atlas : layers[0], sideMm = extentMm(framed) + (framed === atlas) * AROUND_MM;
  const box = { mm: (axis, share) => framed.origin[axis] + framed.voxel * (framed.shape[axis] - 1) / 2 + sideMm * (share - 0.5) };
  const shareOf = (axis) => (state.point[axis] - box.mm(axis, 0)) / sideMm;
  const panes = all(".plane", viewer), isOn = (name) => viewer.querySelector(name)?.checked;
  const moved = (changes) => Object.assign([...state.point], changes);
  let drawn;

  function drawPlane(pane, plane, layer, frame, gain) {
    const image = new ImageData(SIDE, SIDE), context = pane.querySelector("canvas").getContext("2d"), [cut, across, up] = plane;
    if (isOn(".over") && layer !== anatomy) paint(image, sampled(anatomy, anatomy.frames[0], plane, box, true), anatomy, 1, 1);
    paint(image, sampled(layer, layer.frames[frame], plane, box, true), layer, gain, OVER);
    if (atlas) {
      const rows = sampled(atlas, atlas.rows, plane, box, false);
      if (isOn(".borders")) outline(image, rows, BORDER, false);
      for (const members of state.regions.map((region) => new Set(atlas.members[region]))) {
        outline(image, rows.map((row) => members.has(row - 1)), MARK, true);
      }
    }
    context.putImageData(image, 0, 0);
    const x = SIDE * shareOf(across), y = SIDE * (1 - shareOf(up)), radius = SIDE * MARK_MM / sideMm, cross = new Path2D();
    for (const [dx, dy] of [[1, 0], [-1, 0], [0, 1], [0, -1]]) {
      cross.moveTo(x + dx * radius, y + dy * radius);
      cross.lineTo(x + 2 * dx * radius, y + 2 * dy * radius);
    }
    if (state.row && !state.regions.length) cross.addPath(new Path2D(`M ${x - radius} ${y} a ${radius} ${radius} 0 1 0 0 -0.01`));
    Object.assign(context, { strokeStyle: "#00e676", lineWidth: 2 }).stroke(cross);
    pane.querySelector("input").value = state.point[cut];
    pane.querySelector("output").textContent = `${"xyz"[cut]} = ${Math.round(state.point[cut])} mm`;
  }

  function draw() {
    const choice = viewer.querySelector(".layer").selectedIndex, layer = layers[choice];
    const frame = layer.frames.length > 1 ? state.frame : 0, scale = layer.scales[state.dose] ?? 1;
    const high = isOn(".shared") ? Math.max(...layer.highs) : layer.highs[frame];
    const [lowText, bar, highText] = viewer.querySelector(".scale").children;
    lowText.textContent = numberText(scale * layer.low, layer);
    highText.textContent = `${numberText(scale * high, layer)} ${layer.unit}`;
    bar.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(layer.colours), 256, 1), 0, 0);
    const byte = byteAt(layer, layer.frames[frame], state.point), row = atlas ? byteAt(atlas, atlas.rows, state.point) : 0;
    const value = scale * (layer.low + (layer.highs[frame] - layer.low) * (byte - 1) / (layer.levels - 1));
    const level = byte ? `${byte === layer.levels ? "at least" : "about"} ${numberText(value, layer, 2)}` : "no value";
    viewer.querySelector(".here").textContent = `Here: ${row ? `${atlas.names[row - 1]}, ` : ""}${level}`;
    const shown = JSON.stringify([choice, frame, high, state.point, state.regions, !state.row, isOn(".over"), isOn(".borders")]);
    if (shown === drawn) return;
    drawn = shown;
    PLANES.forEach((plane, n) => drawPlane(panes[n], plane, layer, frame, (layer.highs[frame] - layer.low) / (high - layer.low)));
  }

  PLANES.forEach(([cut, across, up], n) => {
    const canvas = Object.assign(panes[n].querySelector("canvas"), { width: SIDE, height: SIDE }), slider = panes[n].querySelector("input");
    Object.assign(slider, { min: Math.ceil(origin[cut]), max: Math.floor(origin[cut] + voxel * (shape[cut] - 1)) });
    slider.addEventListener("input", () => change({ point: moved({ [cut]: Number(slider.value) }) }));
    canvas.addEventListener("click", ({ offsetX, offsetY, shiftKey }) => {
      const point = moved({ [across]: box.mm(across, offsetX / canvas.clientWidth), [up]: box.mm(up, 1 - offsetY / canvas.clientHeight) });
      const row = atlas ? byteAt(atlas, atlas.rows, point) : 0;
      choose(row ? [row - 1] : [], shiftKey || !row, { point });
      showChosenRows();
    });
  });
  const adding = viewer.querySelector(".region");
  adding?.append(...atlas.names.map((name, row) => new Option(name, row)).sort((a, b) => a.text.localeCompare(b.text, "en", { numeric: true })));
  adding?.addEventListener("change", () => {
    if (adding.value) choose([Number(adding.value)], true);
    adding.selectedIndex = 0;
    showChosenRows();
  });
  viewer.querySelector(".options").addEventListener("input", draw);
  redraws.push(draw);
}

async function setUpViewers() {
  const atlas = shared.atlas && { ...shared.atlas, rows: new Uint16Array((await inflate(shared.atlas.rows)).buffer) };
  const anatomy = shared.anatomy && await unpacked(shared.anatomy);
  await Promise.all(all(".viewer").map((viewer) => setUpViewer(viewer, atlas, anatomy)));
}
