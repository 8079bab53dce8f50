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
/** Envoy wants a wildcard that has no name at the start of its segment. */
const AFTER_TEXT = /[^/*=]\*/;
const AMBIGUOUS = /\*\*.*\*|\*[^/*]+\*/;

export function validateUriTemplate(field: string, text: string, check: Validation): UriTemplate {
  if (text.length > MAX_LENGTH) check.reject(field, `is over ${MAX_LENGTH} characters long`);
  const globs = text.replace(VARIABLE, (_, part?: string) => part ?? '*');
  if (
    !GLOBS.test(globs) ||
    AFTER_TEXT.test(text) ||
    AMBIGUOUS.test(globs) ||
    /[*}]\{|\}\*/.test(text)
  ) {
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
