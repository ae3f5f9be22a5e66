// Live H.264 from a WebSocket. A text message names the codec and starts a stream; binary ones carry it.
import { makeUrl, getElement } from "./common.js";

const RECONNECT_INTERVAL_MS = 700;
const IDLE_TIMEOUT_MS = 6000;
const MediaSourceClass = window.MediaSource ?? window.ManagedMediaSource;

/** WebCodecs: each frame is drawn as soon as it is decoded. Browsers offer it on localhost and HTTPS. */
class CanvasPlayer {
  static format = "h264";

  constructor(codec, onFrame, onError) {
    const canvas = getElement("canvas");
    canvas.hidden = false;
    this.timestamp = 0;
    this.decoder = new VideoDecoder({
      error: onError,
      output(frame) {
        const { displayWidth: width, displayHeight: height } = frame;
        if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
        canvas.getContext("2d", { alpha: false }).drawImage(frame, 0, 0);
        frame.close();
        onFrame(width, height);
      },
    });
    this.decoder.configure({ codec, optimizeForLatency: true });
  }

  pushPacket(bytes) {
    const isKeyframe = bytes[0] === 1;
    this.isSkipping = !isKeyframe && (this.isSkipping || this.decoder.decodeQueueSize > 10);
    if (this.isSkipping || this.decoder.state !== "configured") return;
    const type = isKeyframe ? "key" : "delta";
    this.decoder.decode(new EncodedVideoChunk({ type, timestamp: this.timestamp++, data: bytes.subarray(1) }));
  }

  close() {
    if (this.decoder.state !== "closed") this.decoder.close();
  }
}

/** Media Source Extensions: fragmented MP4 into a video element that is kept near the live edge. */
class ElementPlayer {
  static format = "mp4";

  constructor(codec, onFrame, onError) {
    const video = (this.video = getElement("video"));
    const source = new MediaSourceClass();
    this.pendingFragments = [];
    source.addEventListener("sourceopen", () => {
      URL.revokeObjectURL(video.src);
      this.buffer = source.addSourceBuffer(`video/mp4; codecs="${codec}"`);
      this.buffer.onupdateend = () => this.appendPending();
      this.appendPending();
    }, { once: true });
    let lastTimeS = 0;
    video.ontimeupdate = () => {
      if (video.currentTime !== lastTimeS && video.videoWidth) onFrame(video.videoWidth, video.videoHeight);
      lastTimeS = video.currentTime;
    };
    video.onerror = this.onError = onError;
    Object.assign(video, { hidden: false, src: URL.createObjectURL(source) });
    video.play().catch(() => {}); // the next stream replaces this one
  }

  pushPacket(bytes) {
    this.pendingFragments.push(bytes);
    this.appendPending();
  }

  appendPending() {
    const { video, buffer } = this;
    if (!buffer || buffer.updating) return;
    try {
      const ranges = buffer.buffered;
      if (ranges.length) {
        const end = ranges.end(ranges.length - 1);
        const lagS = end - video.currentTime;
        if (lagS > 1) video.currentTime = end - 0.1;
        video.playbackRate = lagS > 0.2 ? 1.25 : 1;
        if (video.currentTime - ranges.start(0) > 90) return buffer.remove(0, video.currentTime - 45);
      }
      if (this.pendingFragments.length) buffer.appendBuffer(this.pendingFragments.shift());
    } catch (error) {
      this.onError(error);
    }
  }

  close() {
    this.buffer = this.video.ontimeupdate = this.video.onerror = null;
  }
}

const H264 = { codec: "avc1.42c028" };
const hasWebCodecs = window.VideoDecoder && (await VideoDecoder.isConfigSupported(H264)).supported;
const Player = hasWebCodecs ? CanvasPlayer : ElementPlayer;

/** Shows one view, and reconnects automatically. */
export class LiveVideo {
  lastFrameMs = null;
  closeReason = "";

  constructor(view) {
    this.showView(view);
    setInterval(() => this.#maintainConnection(), RECONNECT_INTERVAL_MS);
  }

  showView(view) {
    this.view = view;
    this.#disconnect();
    const url = makeUrl("api/video");
    url.protocol = url.protocol.replace("http", "ws");
    url.search = new URLSearchParams({ view, format: Player.format });
    this.lastMessageMs = performance.now();
    this.socket = Object.assign(new WebSocket(url), {
      binaryType: "arraybuffer",
      onmessage: ({ data }) => this.#handleMessage(data),
      onclose: ({ reason }) => (this.closeReason = reason),
    });
  }

  #handleMessage(data) {
    this.lastMessageMs = performance.now();
    if (typeof data !== "string") return this.player.pushPacket(new Uint8Array(data));
    this.player?.close();
    this.player = new Player(JSON.parse(data).codec, (...size) => this.#handleFrame(...size), () => this.#disconnect());
  }

  #handleFrame(width, height) {
    this.lastFrameMs = performance.now();
    this.closeReason = "";
    getElement("stage").style.setProperty("--aspect", width / height);
  }

  #maintainConnection() {
    if (document.hidden) return this.#disconnect(); // lets the server stop encoding this view
    const isDisconnected = !this.socket || this.socket.readyState === WebSocket.CLOSED;
    if (isDisconnected || performance.now() - this.lastMessageMs > IDLE_TIMEOUT_MS) this.showView(this.view);
  }

  #disconnect() {
    if (this.socket) Object.assign(this.socket, { onmessage: null, onclose: null }).close();
    this.player?.close();
    this.socket = this.player = null;
  }
}
