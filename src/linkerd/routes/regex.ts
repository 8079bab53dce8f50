// Linkerd's expressions are written for Rust's `regex` crate. These run them on RE2, and test them
// as a sidecar does.
import type { Regex } from '../../resources/model/matchers';
import { compileRegex } from '../../resources/regex';
import type { Validation } from '../../resources/validation';
import { messageOf } from '../../util/errors';

const ESCAPE = String.raw`\\[pPxuUb]\{[^}]{0,64}\}|\\u[\da-fA-F]{4}|\\U[\da-fA-F]{8}|\\x[\da-fA-F]{2}|\\[pP]?.`;
const TOKEN = new RegExp(
  String.raw`${ESCAPE}|\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|\[\^?\]?|(?:[*+?]|\{[\d\s,]{1,32}\})\??|.`,
  'suy',
);
const CLASS_TOKEN = new RegExp(String.raw`${ESCAPE}|\[:\^?[a-z]+:\]|&&|--|~~|.`, 'suy');
/** RE2 would take each of these for plain text. */
const RUST_ONLY = /^(?:\\[<>]|\\b\{.*)$/s;
const RUST_ONLY_IN_CLASS = /^(?:\[|&&|--|~~)$/;
const WORD = String.raw`\p{L}\p{M}\p{Nd}\p{Pc}`;
const SPACE = String.raw`\t-\r\x85\p{Z}`;
/** Rust's classes cover Unicode, and RE2's only ASCII. */
const UNICODE_CLASSES: Readonly<Record<string, string>> = { d: '\\p{Nd}', w: WORD, s: SPACE };
const MAX_SOURCE_LENGTH = 10_000;

/** Throws if RE2 has no way to say it. `isUnicode` is for text that need not be ASCII. */
function toRe2(source: string, isUnicode: boolean): string {
  if (source.length > MAX_SOURCE_LENGTH) return source; // Compiling it gives the error.
  const groups: { start: number; isVerbose: boolean }[] = [];
  let output = '';
  let [isVerbose, inClass, inComment, wasRepeat] = [false, false, false, false];
  /** Where in `output` the operand of a repetition would begin. */
  let operand = 0;
  for (let at = 0; at < source.length;) {
    const lexer: RegExp = inClass ? CLASS_TOKEN : TOKEN;
    lexer.lastIndex = at;
    let token: string = (inComment ? source[at] : lexer.exec(source)?.[0]) ?? '';
    at += token.length;
    if (inComment || (isVerbose && /^[#\s]$/.test(token))) {
      inComment = token === '#' || (inComment && token !== '\n');
      continue;
    }
    if ((inClass && RUST_ONLY_IN_CLASS.test(token)) || RUST_ONLY.test(token)) {
      throw new Error(`RE2 has nothing like its ${token}`);
    }
    token = rewriteEscape(token, inClass, isUnicode);
    const isRepeat = !inClass && /^[*+?]|^\{./s.test(token);
    if (inClass) {
      inClass = token !== ']';
    } else if (isRepeat) {
      // Rust repeats a repetition, as in `/static/**`, where RE2 needs a group.
      if (wasRepeat) output = `${output.slice(0, operand)}(?:${output.slice(operand)})`;
      token = token.replace(/\s/g, '');
    } else if (token === ')') {
      ({ start: operand, isVerbose } = groups.pop() ?? { start: 0, isVerbose });
    } else if (token.startsWith('(')) {
      if (!token.endsWith(')')) groups.push({ start: output.length, isVerbose });
      const [, on, off = '', end] = /^\(\?([a-zA-Z]*)(?:-([a-zA-Z]+))?([:)])$/.exec(token) ?? [];
      if (on !== undefined) {
        isVerbose = !off.includes('x') && (isVerbose || on.includes('x'));
        const flags = `${on}-${off}`.replace(/[xu]/g, '').replace(/-$/, '');
        token = flags || end === ':' ? `(?${flags}${end}` : '';
      }
    } else {
      operand = output.length;
      inClass = /^\[\^?\]?$/.test(token);
    }
    wasRepeat = isRepeat;
    output += token;
  }
  return output;
}

function rewriteEscape(token: string, inClass: boolean, isUnicode: boolean): string {
  if (/^\\[uU]./.test(token)) return `\\x{${token.slice(2).replace(/[{}]/g, '')}}`;
  const letter = isUnicode ? /^\\([dws])$/i.exec(token)?.[1] : undefined;
  const members = letter && UNICODE_CLASSES[letter.toLowerCase()];
  if (!members) return token;
  const isNegated = letter !== letter.toLowerCase();
  if (!inClass) return `[${isNegated ? '^' : ''}${members}]`;
  if (isNegated) throw new Error(`RE2 has nothing like its ${token} inside a class`);
  return members;
}

function compile(field: string, source: string, check: Validation, isUnicode = false): Regex {
  try {
    return compileRegex(toRe2(source, isUnicode), check);
  } catch (error) {
    // RE2 quotes the expression, and one for a header may hold a secret.
    const why = messageOf(error).replace(/: `.*/s, '');
    return check.reject(field, `is not a usable regular expression: ${why}`);
  }
}

/**
 * Reads a policy's regex. A sidecar takes the first match that it finds, and only then asks whether that is all
 * of the text, so `/a|/a/b` does not match `/a/b`.
 */
export function readPolicyRegex(
  field: string,
  source: string,
  check: Validation,
  isUnicode = false,
): Regex {
  const regex = compile(field, source, check, isUnicode);
  return {
    source,
    matches: text => regex.matches(text) && regex.firstMatch(text) === text,
    matchesIgnoringCase: text => regex.matchesIgnoringCase(text),
    firstMatch: text => regex.firstMatch(text),
    replaceAll: (text, substitution) => regex.replaceAll(text, substitution),
  };
}

/**
 * Reads a profile's regex. A sidecar writes `^` and `$` around it with no group, so `/a|/b` matches whatever
 * begins with `/a` or ends with `/b`.
 */
export function readProfileRegex(
  field: string,
  source: string,
  check: Validation,
): (path: string) => boolean {
  const anchored = `${source.startsWith('^') ? '' : '^'}${source}${source.endsWith('$') ? '' : '$'}`;
  const regex = compile(field, anchored, check);
  if (!/[|$]/.test(anchored.slice(0, -1)) && !anchored.endsWith('\\$')) {
    return path => regex.matches(path);
  }
  return path => regex.firstMatch(path) !== undefined;
}

/** Text that begins whatever `source` matches, as far as can be told without compiling it. */
export function literalPrefixOf(source: string): string {
  return source.includes('|') ? '' : (/^\^?((?:[\w/-](?![*?{]))*)/.exec(source)?.[1] ?? '');
}
