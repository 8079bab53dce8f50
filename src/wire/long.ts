// The build gives this to the protobufjs reader that it puts in core.js, in place of the `long`
// package. That one compiles WebAssembly as it loads, for arithmetic that we never do.
class Long {
  constructor(
    readonly low: number,
    readonly high: number,
    readonly unsigned: boolean,
  ) {}

  static isLong(value: unknown): boolean {
    return value instanceof Long;
  }

  toNumber(): number {
    return (this.unsigned ? this.high >>> 0 : this.high) * 2 ** 32 + (this.low >>> 0);
  }

  toString(): string {
    const high = BigInt(this.unsigned ? this.high >>> 0 : this.high);
    return String((high << 32n) + BigInt(this.low >>> 0));
  }
}

export = Long;
