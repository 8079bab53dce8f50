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

/** JSON.parse has no limit of its own, and takes seconds over megabytes of open brackets. */
function nestsTooDeep(json: string): boolean {
  let depth = 0;
  let inString = false;
  for (let at = 0; at < json.length && depth <= MAX_JSON_DEPTH; at++) {
    const character = json[at];
    if (character === '"') inString = !inString;
    else if (inString) at += character === '\\' ? 1 : 0;
    else if (character === '[' || character === '{') depth++;
    else if (character === ']' || character === '}') depth--;
  }
  return depth > MAX_JSON_DEPTH;
}

/** Reads JSON, JSON with comments and trailing commas, or YAML. The content tells which. */
export function parseDocument(source: string, yamlLimits?: YamlLimits): unknown {
  const text = source.replace(/^\ufeff+/, '');
  try {
    if (!nestsTooDeep(text)) return JSON.parse(text);
  } catch {
    // The slower readers below either accept the text or say on which line it is wrong.
  }
  const lines = text.replace(/\r\n?/g, '\n');
  const json = require('./commented-json') as typeof import('./commented-json');
  const first = json.skipBlanks(lines, 0);
  if (first === lines.length) throw new DocumentError('is empty');
  if (json.startsAsJson(lines, first)) return json.parseCommentedJson(lines);
  return (require('./yaml-document') as typeof import('./yaml-document')).parseYaml(
    lines,
    yamlLimits,
  );
}
