import { printable } from '../../util/text';
import type { Tally } from './traffic';

const LABEL_WIDTH = 13;
/** Room for the longest figures, so that every bar has the same length. */
const FIGURES_WIDTH = 43;
const MAX_BAR_WIDTH = 40;
const MIN_BAR_WIDTH = 8;
const PIPED_WIDTH = 80;
const INDENT = '   ';

const BOLD = 1;
const DIM = 2;
/** Glyphs differ as well as colours, so a bar also reads without colour. */
const STYLES: Readonly<Record<string, { glyph: string; colour: number }>> = {
  v1: { glyph: '█', colour: 34 },
  v2: { glyph: '▒', colour: 32 },
  v3: { glyph: '▓', colour: 35 },
  served: { glyph: '█', colour: 32 },
  denied: { glyph: '░', colour: 33 },
  closed: { glyph: '░', colour: 33 },
};
const FAILED = { glyph: '×', colour: 31 };

/** Prints the demo: rows are redrawn with bars on a terminal, and written once to anything else. */
export class Screen {
  private readonly live: boolean;
  private readonly coloured: boolean;

  constructor(private readonly out: NodeJS.WriteStream) {
    this.live = out.isTTY && process.env.TERM !== 'dumb';
    this.coloured = this.live && out.hasColors();
  }

  heading(text: string): void {
    this.out.write('\n');
    this.paragraph(text, '', BOLD);
  }

  /** Begins a part of an act. */
  step(text: string): void {
    this.out.write('\n');
    this.paragraph(text, INDENT);
  }

  /** Prints the lines as they are. */
  code(text: string, { isContinued = false } = {}): void {
    const lines = text.split(/\r?\n/).map(line => line && INDENT + printable(line));
    this.out.write(`${isContinued ? '' : '\n'}${lines.join('\n')}\n`);
  }

  note(text: string): void {
    this.paragraph(text, INDENT, DIM);
  }

  paragraph(text: string, indent = '', style?: number): void {
    const lines: string[] = [];
    for (const word of printable(text).split(' ')) {
      const longer = `${lines.at(-1)} ${word}`;
      const fits = lines.length > 0 && indent.length + longer.length < this.width;
      if (fits) lines.splice(-1, 1, longer);
      else lines.push(word);
    }
    for (const line of lines) this.out.write(`${indent}${this.paint(line, style)}\n`);
  }

  /** Shows a row that is still counting. */
  update(label: string, backends: readonly string[], tally: Tally): void {
    if (!this.live) return;
    // With wrapping off, a row that is too long cannot spill onto a line that is never cleared.
    this.out.write(`\r\x1b[?7l${this.row(label, backends, tally)}\x1b[K\x1b[?7h`);
  }

  finish(label: string, backends: readonly string[], tally: Tally): void {
    this.out.write(`${this.live ? '\r\x1b[K' : ''}${this.row(label, backends, tally)}\n`);
  }

  private get width(): number {
    return (this.live && this.out.columns) || PIPED_WIDTH;
  }

  private row(label: string, backends: readonly string[], tally: Tally): string {
    const parts = [...new Set([...backends, ...tally.answers.keys()])].map(name => {
      const count = tally.answers.get(name) ?? 0;
      const share = `(${Math.round((100 * count) / (tally.calls || 1))}%)`;
      const text = `${name} ${String(count).padStart(4)} ${share.padEnd(6)}`;
      return { count, text, ...(STYLES[name] ?? FAILED) };
    });
    parts.push({ count: tally.failed, text: `failed ${tally.failed}`, ...FAILED });
    const figures = parts.map(({ text, count, colour }) => this.paint(text, count ? colour : DIM));

    const room = this.width - INDENT.length - LABEL_WIDTH - FIGURES_WIDTH - 2;
    const width = Math.min(room, MAX_BAR_WIDTH);
    let bar = '';
    if (this.live && width >= MIN_BAR_WIDTH) {
      let counted = 0;
      let drawn = 0;
      for (const { count, glyph, colour } of parts) {
        counted += count;
        const end = Math.round((width * counted) / (tally.calls || 1));
        bar += this.paint(glyph.repeat(end - drawn), colour);
        drawn = end;
      }
      bar += ' '.repeat(width - drawn + 2);
    }
    return `${INDENT}${label.padEnd(LABEL_WIDTH)}${bar}${figures.join('  ')}`;
  }

  private paint(text: string, style: number | undefined): string {
    return this.coloured && style ? `\x1b[${style}m${text}\x1b[0m` : text;
  }
}
