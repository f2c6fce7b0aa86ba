// Plain mode, with no SDK. Start `streamproc serve tracking`, and run this beside a frame.jpg with Node.js 22.

const image = require("node:fs").readFileSync("frame.jpg");
const socket = new WebSocket("ws://127.0.0.1:8765/v1/plain/tracking/gate-3");
socket.onopen = () => [image, image, image, "close"].forEach((message) => socket.send(message));
socket.onmessage = (event) => console.log(event.data);
socket.onerror = (event) => console.error("cannot reach the server:", event.message);
