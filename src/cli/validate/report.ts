import { kindOfPath } from '../../resources/validation';
import { didYouMean } from '../../util/spelling';
import { plural, truncateMiddle } from '../../util/text';

const MAX_LINE_LENGTH = 1000;

/** What was found in one file. */
export class Report {
  /** What the file turned out to be. */
  content = '';
  readonly errors = new Set<string>();
  readonly warnings = new Set<string>();
  /** By kind, so that a setting on a thousand routes takes one line. */
  private readonly skipped = new Map<string, { first: string; paths: Set<string> }>();

  skip(path: string, note = ''): void {
    const kind = kindOfPath(path);
    const entry = this.skipped.get(kind) ?? { first: path + note, paths: new Set() };
    this.skipped.set(kind, entry);
    entry.paths.add(path);
  }

  unknown(path: string, suggestion?: string): void {
    this.skip(path, ` is not a known field${didYouMean(suggestion)}`);
  }

  summarize(file: string): object {
    const { content, errors, warnings, skipped } = this;
    return {
      file,
      ok: errors.size === 0,
      content,
      errors: [...errors],
      warnings: [...warnings],
      skipped: [...skipped.values()].flatMap(({ paths }) => [...paths]),
    };
  }

  format(file: string): string[] {
    const { errors, warnings, skipped, content } = this;
    const outcome = errors.size > 0 ? plural(errors.size, 'error') : 'ok';
    const details = [content, skipped.size > 0 && `${plural(skipped.size, 'setting')} skipped`]
      .filter(Boolean)
      .join(', ');
    return [
      ...[...skipped.values()].map(
        ({ first, paths }) =>
          `skipped: ${first}${paths.size > 1 ? ` (and ${paths.size - 1} more like it)` : ''}`,
      ),
      ...[...warnings].map(text => `warning: ${text}`),
      ...[...errors].map(text => `error: ${text}`),
      details ? `${outcome} (${details})` : outcome,
    ].map(line => `${file}: ${truncateMiddle(line, MAX_LINE_LENGTH)}`);
  }
}
