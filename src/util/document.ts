import { parseCommentedJson, skipBlanks, startsAsJson } from './commented-json';
import type { YamlLimits } from './yaml-document';

/** Text that can't be read. The message completes "the file ..." and never quotes the content. */
export class DocumentError extends Error {}

/** A fault at `offset` in `text`, named by its line and column. */
export function errorAt(text: string, offset: number, problem: string): DocumentError {
  let line = 1;
  let lineStart = 0;
  for (let at = text.indexOf('\n'); at >= 0 && at < offset; at = text.indexOf('\n', lineStart)) {
    line++;
    lineStart = at + 1;
  }
  return new DocumentError(
    `has an error at line ${line}, column ${offset - lineStart + 1}: ${problem}`,
  );
}

export const MAX_JSON_DEPTH = 100;
/** `{},` is three bytes of text and sixty of memory, so a size in bytes is no limit. */
const MAX_JSON_VALUES = 5_000_000;

export function checkJsonValues(count: number): void {
  if (count > MAX_JSON_VALUES) {
    throw new DocumentError(`is above the limit of ${MAX_JSON_VALUES} JSON values`);
  }
}

/**
 * JSON.parse has no limits of its own: it takes seconds over megabytes of open brackets, and ends
 * the process if the heap fills. This throws if there are too many values.
 */
export function nestsTooDeep(json: string): boolean {
  let depth = 0;
  let values = 1;
  let opened = false;
  let inString = false;
  for (let at = 0; at < json.length && depth <= MAX_JSON_DEPTH; at++) {
    const character = json.charAt(at);
    if (inString) {
      if (character === '\\') at++;
      else inString = character !== '"';
    } else if (character > ' ') {
      const closes = character === ']' || character === '}';
      if (character === ',' || (opened && !closes)) checkJsonValues(++values);
      opened = character === '[' || character === '{';
      inString = character === '"';
      depth += Number(opened) - Number(closes);
    }
  }
  return depth > MAX_JSON_DEPTH;
}

/** Reads JSON, JSON with comments and trailing commas, or YAML. The content tells which. */
export function parseDocument(source: string, yamlLimits?: YamlLimits): unknown {
  const text = source.replace(/^\ufeff+/, '');
  const isTooDeep = nestsTooDeep(text);
  try {
    if (!isTooDeep) return JSON.parse(text);
  } catch {
    // The slower readers below either accept the text or say on which line it is wrong.
  }
  const lines = text.replace(/\r\n?/g, '\n');
  const first = skipBlanks(lines, 0);
  if (first === lines.length) throw new DocumentError('is empty');
  if (startsAsJson(lines, first)) return parseCommentedJson(lines);
  return (require('./yaml-document') as typeof import('./yaml-document')).parseYaml(
    lines,
    yamlLimits,
  );
}
