// Draws the panels of turntable.py. They are small, so a plain depth buffer is quick enough, and it works where WebGL
// is switched off or has run out of contexts.
"use strict";

const HOME = [[0.707, 0.707, 0], [-0.339, 0.339, 0.877], [0.62, -0.62, 0.48]]; // Right, up, towards the eye.
const LIGHT = [-0.43, 0.5, 0.75];
const UNIT = 2 / 32767;

function decode(text, Type) {
  return new Type(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);
}

// The view's rows after a turn in the plane of two of them.
function turned(view, first, second, angle) {
  const cos = Math.cos(angle), sin = Math.sin(angle), rows = [...view];
  rows[first] = view[first].map((x, k) => cos * x + sin * view[second][k]);
  rows[second] = view[second].map((x, k) => cos * x - sin * view[first][k]);
  return rows;
}

function draw({ canvas, colour, vertices, faces, dotColours, vertexColours }, view, zoom) {
  const size = canvas.width, half = size / 2, image = new ImageData(size, size);
  const depths = new Float32Array(size * size).fill(-Infinity);
  const [X, Y, Z] = view.map((row, axis) => Float32Array.from({ length: vertices.length / 3 }, (_, k) => {
    const along = UNIT * zoom * half * (row[0] * vertices[3 * k] + row[1] * vertices[3 * k + 1] + row[2] * vertices[3 * k + 2]);
    return axis === 2 ? along : axis === 0 ? half + along : half - along;
  }));

  function paint(x, y, depth, light, own = colour) {
    const pixel = y * size + x;
    if (x < 0 || x >= size || !(depth > depths[pixel])) return;
    depths[pixel] = depth;
    for (let k = 0; k < 3; k++) image.data[4 * pixel + k] = light * own[k];
    image.data[4 * pixel + 3] = 255;
  }

  function triangle(a, b, c) {
    const ux = X[b] - X[a], uy = Y[b] - Y[a], uz = Z[b] - Z[a], vx = X[c] - X[a], vy = Y[c] - Y[a], vz = Z[c] - Z[a];
    const nx = uy * vz - uz * vy, ny = uz * vx - ux * vz, area = ux * vy - uy * vx;
    if (!area) return;
    const facing = (LIGHT[0] * nx - LIGHT[1] * ny + LIGHT[2] * area) * Math.sign(area) / Math.hypot(nx, ny, area);
    const ambient = vertexColours.length ? 0.7 : 0.3; // A scan's colours have their own light and shade.
    const light = ambient + (1 - ambient) * Math.max(0, facing);
    const own = vertexColours.length ? colour.map((_, k) => (vertexColours[3 * a + k] + vertexColours[3 * b + k] + vertexColours[3 * c + k]) / 3) : colour;
    const left = Math.max(0, Math.ceil(Math.min(X[a], X[b], X[c]))), right = Math.min(size - 1, Math.max(X[a], X[b], X[c]));
    const top = Math.max(0, Math.ceil(Math.min(Y[a], Y[b], Y[c]))), bottom = Math.min(size - 1, Math.max(Y[a], Y[b], Y[c]));
    for (let y = top; y <= bottom; y++) {
      for (let x = left; x <= right; x++) {
        const u = ((x - X[a]) * vy - (y - Y[a]) * vx) / area, v = ((y - Y[a]) * ux - (x - X[a]) * uy) / area;
        if (u >= -1e-6 && v >= -1e-6 && u + v <= 1 + 1e-6) paint(x, y, Z[a] + u * uz + v * vz, light, own);
      }
    }
  }

  function dot(k) {
    const side = Math.round(size / 110), light = 1 - 0.9 * Z[k] / (zoom * half); // The nearer, the darker.
    for (let n = 0; n < side * side; n++) {
      paint(Math.round(X[k] - side / 2) + n % side, Math.round(Y[k] - side / 2) + Math.floor(n / side), Z[k], light);
    }
  }

  // The last vertices are dots over the mesh. They are lifted a little, or it would hide those that lie in it.
  for (let n = 0, k = X.length - dotColours.length / 3; k < X.length; n += 3, k++) {
    const x = Math.round(X[k]) - 2, y = Math.round(Y[k]) - 2, own = dotColours.subarray(n, n + 3);
    for (let m = 0; m < 16; m++) paint(x + m % 4, y + (m >> 2), Z[k] + 0.04 * zoom * half, 1, own);
  }
  if (faces) for (let k = 0; k < faces.length; k += 3) triangle(faces[k], faces[k + 1], faces[k + 2]);
  else X.forEach((_, k) => dot(k));
  canvas.getContext("2d").putImageData(image, 0, 0);
}

for (const table of document.querySelectorAll(".turntable")) {
  const panels = [...table.querySelectorAll("canvas")].map((canvas) => {
    const { colour, vertices, faces, dots = "", dotColours = "", vertexColours = "" } = canvas.dataset;
    return {
      canvas,
      colour: colour.split(",").map(Number),
      vertices: Int16Array.from([...decode(vertices, Int16Array), ...decode(dots, Int16Array)]),
      dotColours: decode(dotColours, Uint8Array),
      vertexColours: decode(vertexColours, Uint8Array),
      faces: faces === undefined ? null : decode(faces, Uint16Array),
    };
  });
  let view = HOME, zoom = 1, waiting = false;

  function show() {
    waiting = false;
    for (const panel of panels) draw(panel, view, zoom);
  }

  function change(across, down, factor = 1) {
    view = turned(turned(view, 0, 2, across), 1, 2, -down);
    zoom = Math.min(8, Math.max(0.5, zoom * factor));
    if (!waiting) requestAnimationFrame(show);
    waiting = true;
  }

  table.addEventListener("pointerdown", (event) => table.setPointerCapture(event.pointerId));
  table.addEventListener("pointermove", (event) => {
    if (table.hasPointerCapture(event.pointerId)) change(event.movementX / 80, event.movementY / 80);
  });
  table.addEventListener("wheel", (event) => {
    if (document.activeElement !== table) return; // Until it is clicked, the wheel scrolls the page.
    event.preventDefault();
    change(0, 0, Math.exp(-event.deltaY / 500));
  });
  table.addEventListener("keydown", (event) => {
    const turn = { ArrowLeft: [-0.2, 0], ArrowRight: [0.2, 0], ArrowUp: [0, -0.2], ArrowDown: [0, 0.2] }[event.key];
    if (!turn) return;
    event.preventDefault();
    change(...turn);
  });
  table.addEventListener("dblclick", () => {
    [view, zoom] = [HOME, 1];
    show();
  });
  show();
}
