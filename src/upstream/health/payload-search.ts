/** Looks for blocks of bytes, in order but not necessarily together, in a stream of chunks. */
export class PayloadSearch {
  private found = 0;
  /** What could still be the start of the next block. */
  private tail: Buffer = Buffer.alloc(0);

  constructor(private readonly blocks: readonly Uint8Array[]) {}

  get isDone(): boolean {
    return this.found === this.blocks.length;
  }

  add(chunk: Buffer): void {
    if (this.isDone) return;
    let rest = Buffer.concat([this.tail, chunk]);
    for (let block; (block = this.blocks[this.found]); this.found++) {
      const at = rest.indexOf(block);
      if (at < 0) {
        this.tail = rest.subarray(Math.max(rest.length - block.length + 1, 0));
        return;
      }
      rest = rest.subarray(at + block.length);
    }
  }
}
