import { styleText } from 'node:util';
import { printable } from '../util/text';

type Style = Parameters<typeof styleText>[0];

/** A piece of a line. One that is false or unset is left out. */
export type Part = string | { readonly style: Style; readonly text: string } | false | undefined;

const styled =
  (style: Style) =>
  (text: string): Part => ({ style, text });

export const bold = styled('bold');
export const dim = styled('dim');
export const bad = styled('red');
export const good = styled('green');
export const warn = styled('yellow');

const FRAMES = '|/-\\';
const FRAME_MS = 120;
const ERASE_LINE = '\r\x1b[K';

const isTerminal = (stream: NodeJS.WriteStream): boolean =>
  stream.isTTY && process.env.TERM !== 'dumb';

/** All that a command prints. Text is escaped here, so that no name can steer the terminal. */
export class Terminal {
  private readonly hasColour = isTerminal(process.stdout) && !process.env.NO_COLOR;
  private showsIndicator = false;

  line(...parts: Part[]): void {
    this.write(process.stdout, parts.map(part => this.render(part)).join(''));
  }

  /** Prints it indented, or on one line for a stream of values. */
  json(value: unknown, { oneLine = false } = {}): void {
    // JSON leaves C1 controls and direction overrides as they are. Their escapes are JSON's too.
    const text = JSON.stringify(value, undefined, oneLine ? undefined : 2);
    this.write(process.stdout, text.replace(/[^\n]+/g, printable));
  }

  /** Prints a line on stderr. */
  note(text: string): void {
    this.write(process.stderr, printable(text));
  }

  /** On a terminal, shows `label` and a spinner until `work` settles. */
  async waiting<T>(label: string, work: Promise<T>): Promise<T> {
    const { stdout, stderr } = process;
    if (!isTerminal(stdout) || !isTerminal(stderr)) return work;
    let frame = 0;
    const timer = setInterval(() => {
      const text = `${FRAMES[frame++ % FRAMES.length]} ${printable(label)}`;
      // A line that wraps could not be erased.
      stderr.write(ERASE_LINE + text.slice(0, (stderr.columns || 80) - 1));
      this.showsIndicator = true;
    }, FRAME_MS);
    try {
      return await work;
    } finally {
      clearInterval(timer);
      this.eraseIndicator();
    }
  }

  private render(part: Part): string {
    if (!part) return '';
    if (typeof part === 'string') return printable(part);
    const text = printable(part.text);
    return this.hasColour ? styleText(part.style, text, { validateStream: false }) : text;
  }

  private write(stream: NodeJS.WriteStream, line: string): void {
    this.eraseIndicator();
    stream.write(`${line}\n`);
  }

  private eraseIndicator(): void {
    if (this.showsIndicator) process.stderr.write(ERASE_LINE);
    this.showsIndicator = false;
  }
}

export const variantOf = (apiType: string): string =>
  apiType === 'DELTA_GRPC' ? 'Delta' : 'State of the World';

export const seconds = (ms: number): string => `${Number((ms / 1000).toFixed(ms < 1000 ? 3 : 1))}s`;

/** The local time of day. */
export const clockTime = (time: Date): string => time.toTimeString().slice(0, 8);

const SIGNALS = ['SIGINT', 'SIGTERM'] as const;

/** Resolves at Ctrl-C or SIGTERM. A second signal ends the process as usual. */
export function untilInterrupted(): Promise<void> {
  return new Promise(resolve => {
    const stop = (): void => {
      for (const signal of SIGNALS) process.off(signal, stop);
      resolve();
    };
    for (const signal of SIGNALS) process.on(signal, stop);
  });
}
