// Envoy's path templates, in which `*` and `{name}` are one segment of a path, `**` is any number of
// them, and `{name=a/*}` names a part.
import type { Validation } from '../../resources/validation';
import { quote } from '../../util/text';

/** A segment has one wildcard at most, and none follows `**`, so neither pattern backtracks far. */
export interface UriTemplate {
  /** The text before, between and after its wildcards. */
  readonly literals: readonly string[];
  /** As Envoy reads it, with wildcards that match only the characters that a path should have. */
  readonly strict: RegExp;
  /** As an application's router would read it, with wildcards that match any character. */
  readonly loose: RegExp;
}

const MAX_LENGTH = 256;
const PATH_CHARACTERS = "\\w.~%!$&'()+,;:@=*-";
const VARIABLE = /\{[a-z]\w*(?:=([^{}]+))?\}/gi;
const GLOBS = new RegExp(`^/[/${PATH_CHARACTERS}]*$`);
const WILDCARD = /(\*\*?)/;
const STAR_AFTER_TEXT = /[^/*{]\*|\*{3}/;
const TOO_MANY_WILDCARDS = /\*\*.*\*|\*[^/*]+\*/;

export function validateUriTemplate(field: string, text: string, check: Validation): UriTemplate {
  if (text.length > MAX_LENGTH) check.reject(field, `is over ${MAX_LENGTH} characters long`);
  // Envoy takes such a star for a letter, where its author most likely meant a wildcard.
  if (STAR_AFTER_TEXT.test(text.replace(/\{\w+=/g, '{'))) {
    check.refuse(field, `is ${quote(text)}, which has a \`*\` that does not begin a segment`);
  }
  const globs = text.replace(VARIABLE, (_, part?: string) => part ?? '*');
  if (!GLOBS.test(globs) || TOO_MANY_WILDCARDS.test(globs) || /[*}]\{/.test(text)) {
    check.reject(field, `is ${quote(text)}, which is not a valid template`);
  }
  const parts = globs.split(WILDCARD);
  const pattern = (one: string, any: string): RegExp => {
    const sources = parts.map(part =>
      part === '*' ? one : part === '**' ? any : part.replace(/[$().+]/g, '\\$&'),
    );
    return new RegExp(`^${sources.join('')}$`, 's');
  };
  return {
    literals: parts.filter(part => !WILDCARD.test(part)),
    strict: pattern(`[${PATH_CHARACTERS}]+`, `[/${PATH_CHARACTERS}]*`),
    loose: pattern('[^/]+', '.*'),
  };
}
