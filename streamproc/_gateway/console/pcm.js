// An AudioWorklet that posts its input as 16-bit PCM, a tenth of a second at a time.

class Pcm extends AudioWorkletProcessor {
  #chunk = new Int16Array(Math.round(sampleRate / 10));
  #filled = 0;
  #ended = false;

  constructor() {
    super();
    // Any message to the worklet flushes its samples. It then posts null, to say that no more will come.
    this.port.onmessage = () => {
      if (this.#filled) this.#post();
      this.#ended = true;
      this.port.postMessage(null);
    };
  }

  process([[samples = []]]) {
    if (this.#ended) return false;
    for (const sample of samples) {
      this.#chunk[this.#filled++] = Math.round(Math.max(-1, Math.min(1, sample)) * 32767);
      if (this.#filled === this.#chunk.length) this.#post();
    }
    return true;
  }

  #post() {
    const { buffer } = this.#chunk.slice(0, this.#filled);
    this.port.postMessage(buffer, [buffer]);
    this.#filled = 0;
  }
}

registerProcessor("pcm", Pcm);
