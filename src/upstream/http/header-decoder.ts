/** How many names and values are remembered. */
const SLOTS = 32;
/** A length, and then the bytes. Longer text is cheaper to decode than to compare. */
const SLOT_BYTES = 64;

/** Decodes one endpoint's headers, most of which are the same from one response to the next. */
export class HeaderDecoder {
  private readonly lastBytes = new Uint8Array(SLOTS * SLOT_BYTES);
  private readonly lastText = new Array<string>(SLOTS).fill('');

  /** Names and values in turn, with names in lower case. */
  decode(raw: readonly Buffer[]): string[] {
    const { lastText } = this;
    const flat = new Array<string>(raw.length);
    for (let i = 0; i < raw.length; i++) {
      const bytes = raw[i] as Buffer;
      if (i >= SLOTS || bytes.length >= SLOT_BYTES) flat[i] = toText(bytes, i);
      else if (this.replace(i * SLOT_BYTES, bytes)) flat[i] = lastText[i] = toText(bytes, i);
      else flat[i] = lastText[i] as string;
    }
    return flat;
  }

  /** Puts `bytes` in a slot. False if they were there already. */
  private replace(start: number, bytes: Buffer): boolean {
    const { lastBytes } = this;
    const { length } = bytes;
    let same = 0;
    while (same < length && lastBytes[start + 1 + same] === bytes[same]) same++;
    if (same === length && lastBytes[start] === length) return false;
    lastBytes[start] = length;
    for (let i = same; i < length; i++) lastBytes[start + 1 + i] = bytes[i] as number;
    return true;
  }
}

function toText(bytes: Buffer, position: number): string {
  const text = bytes.toString('latin1');
  return position % 2 === 0 ? text.toLowerCase() : text;
}
