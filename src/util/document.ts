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

const SPACE = /\s+/y;
const LITERAL = /(?:true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?)(?![\w.])/y;
const ESCAPE = /\\(?:["\\/bfnrt]|u[\da-fA-F]{4})/y;
const TOKENS_IN_CHUNK = 4096;

export const MAX_JSON_DEPTH = 100;
/** `{},` is three bytes of text and sixty of memory, so a size in bytes is no limit. */
const MAX_JSON_VALUES = 5_000_000;

function checkJsonValues(count: number): void {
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
export function parseDocument(text: string, yamlLimits?: YamlLimits): unknown {
  const isTooDeep = nestsTooDeep(text);
  try {
    if (!isTooDeep) return JSON.parse(text);
  } catch {
    // The slower readers below either accept the text or say on which line it is wrong.
  }
  const lines = text.replace(/\r\n?/g, '\n');
  const nul = lines.indexOf('\0');
  if (nul >= 0) throw errorAt(lines, nul, 'text cannot hold a NUL character; save it as UTF-8');
  const first = skipBlanks(lines, 0);
  if (first === lines.length) throw new DocumentError('is empty');
  if (startsAsJson(lines, first)) return parseCommentedJson(lines);
  const { parseYaml } = require('./yaml-document') as typeof import('./yaml-document');
  return parseYaml(lines, yamlLimits);
}

/** Where a match at `offset` ends, or 0. */
function matchEnd(pattern: RegExp, text: string, offset: number): number {
  pattern.lastIndex = offset;
  return pattern.test(text) ? pattern.lastIndex : 0;
}

/** The offset of the next character that is neither white space nor part of a comment. */
function skipBlanks(text: string, offset: number): number {
  for (let at = offset; ;) {
    at = matchEnd(SPACE, text, at) || at;
    if (text[at] === '#' || text.startsWith('//', at)) {
      at = text.indexOf('\n', at);
      if (at < 0) return text.length;
    } else if (text.startsWith('/*', at)) {
      const end = text.indexOf('*/', at + 2);
      if (end < 0) throw errorAt(text, at, 'this comment is never closed');
      at = end + 2;
    } else {
      return at;
    }
  }
}

/**
 * YAML would accept some mistyped JSON and give it another meaning. So text that opens with a
 * bracket is held to JSON's rules, unless its first word is unquoted, as in YAML's flow style.
 */
function startsAsJson(text: string, first: number): boolean {
  let at = first;
  for (let depth = 0; depth <= MAX_JSON_DEPTH && /[{[]/.test(text.charAt(at)); depth++) {
    at = skipBlanks(text, at + 1);
  }
  return at > first && !/[A-Za-z_'@]/.test(text.charAt(at));
}

function stringEnd(text: string, start: number): number {
  for (let at = start + 1; at < text.length && text[at] !== '\n';) {
    if (text[at] === '"') return at + 1;
    if (text.charCodeAt(at) < 0x20) {
      throw errorAt(text, at, 'a tab or control character in a string must be escaped');
    }
    const next = text[at] === '\\' ? matchEnd(ESCAPE, text, at) : at + 1;
    if (!next) throw errorAt(text, at, 'unknown escape; write a backslash as \\\\');
    at = next;
  }
  throw errorAt(text, start, 'this string is not closed on its line');
}

/**
 * Reads JSON as people write it, with comments and trailing commas. This checks the grammar, so that
 * an error has a line and quotes nothing, and leaves building the value to JSON.parse.
 */
function parseCommentedJson(text: string): unknown {
  const chunks: string[] = [];
  const tokens: string[] = [];
  const closers: string[] = [];
  let values = 0;
  let at = skipBlanks(text, 0);

  const take = (end: number): void => {
    // Kept apart, tokens take many times the memory of their text.
    if (tokens.length === TOKENS_IN_CHUNK) chunks.push(tokens.splice(0).join(''));
    tokens.push(text.slice(at, end));
    at = skipBlanks(text, end);
  };
  const expected = (what: string): Error => {
    let found = '';
    if (at === text.length) found = ', but the text ends';
    else if (/['\u2018-\u201f]/.test(text.charAt(at))) found = '; JSON needs plain double quotes';
    return errorAt(text, at, `expected ${what}${found}`);
  };

  do {
    // Here an item starts, unless its container is empty or ends with a comma.
    if (closers.length === 0 || text[at] !== closers.at(-1)) {
      checkJsonValues(++values);
      if (closers.at(-1) === '}') {
        if (text[at] !== '"') throw expected('a quoted key or "}"');
        take(stringEnd(text, at));
        if (text[at] !== ':') throw expected('":"');
        take(at + 1);
      }
      if (text[at] === '{' || text[at] === '[') {
        if (closers.length === MAX_JSON_DEPTH) {
          throw errorAt(text, at, `this is nested deeper than the limit of ${MAX_JSON_DEPTH}`);
        }
        closers.push(text[at] === '{' ? '}' : ']');
        take(at + 1);
        continue;
      }
      const end = text[at] === '"' ? stringEnd(text, at) : matchEnd(LITERAL, text, at);
      if (!end) throw expected('a value');
      take(end);
    } else if (tokens.at(-1) === ',') {
      tokens.pop();
    }
    while (closers.length > 0 && text[at] === closers.at(-1)) {
      closers.pop();
      take(at + 1);
    }
    if (closers.length > 0) {
      if (text[at] !== ',') throw expected(`"," or "${closers.at(-1)}"`);
      take(at + 1);
    }
  } while (closers.length > 0);

  if (at < text.length) throw expected('nothing after the closing bracket');
  return JSON.parse(chunks.concat(tokens).join(''));
}
