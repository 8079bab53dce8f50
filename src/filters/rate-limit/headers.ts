// The headers that a rate limit adds, from its configuration or from its service.
import type { HeaderAddition } from '../../resources/model/http';
import { validateAdditions as validateWithOperators } from '../../resources/route/header-edits';
import type { Validation } from '../../resources/validation';
import { append } from '../../routing/header-edits';
import { fitsMetadata, type Refusal, type Stream } from '../../routing/stream';
import { quote } from '../../util/text';

export type Header = readonly [name: string, value: string];

const NAME = /^[!#$%&'*+.^_`|~\da-z-]+$/;
const VALUE = /^[\t -~]*$/;
/** These say where a message goes or ends, or belong to one connection. */
const RESERVED =
  /^(host|content-length|transfer-encoding|te|trailer|connection|keep-alive|proxy-connection|upgrade|http2-settings|expect|__proto__)$/;

export function isSafeHeader(name: string, value: string): boolean {
  return NAME.test(name) && VALUE.test(value) && !RESERVED.test(name);
}

export function validateAdditions(
  field: string,
  options: Parameters<typeof validateWithOperators>[1],
  check: Validation,
): readonly HeaderAddition[] {
  const additions = validateWithOperators(field, options, check);
  for (const addition of additions) {
    const subject = `has ${quote(addition.name)}`;
    if (addition.value.some(part => typeof part !== 'string')) {
      check.refuse(field, `${subject} with a %COMMAND% operator, which is not supported here`);
    }
    if (!isSafeHeader(addition.name, textOf(addition))) {
      check.reject(field, `${subject}, which is reserved or has a value that is not ASCII`);
    }
  }
  return additions;
}

export function withAdditions(
  headers: readonly Header[],
  additions: readonly HeaderAddition[],
): Header[] {
  let result = [...headers];
  for (const addition of additions) {
    const { name } = addition;
    const isPresent = headers.some(([other]) => other === name);
    if (!applies(addition, isPresent)) continue;
    if (overwrites(addition)) result = result.filter(([other]) => other !== name);
    result.push([name, textOf(addition)]);
  }
  return result;
}

export function addToRequest(stream: Stream, additions: readonly HeaderAddition[]): void {
  for (const addition of additions) {
    if (!applies(addition, stream.request.header(addition.name) !== undefined)) continue;
    addRequestHeader(stream, addition.name, textOf(addition), overwrites(addition));
  }
}

export function addRequestHeader(
  { request }: Stream,
  name: string,
  value: string,
  overwrite = false,
): void {
  if (request.isCall && !fitsMetadata(name, value)) return;
  if (overwrite) request.headers.set(name, value);
  else append(request.headers, name, value);
}

export function addRetryAfter(headers: Header[], { httpStatus }: Refusal, seconds: number): void {
  if (httpStatus !== 429 || headers.some(([name]) => name === 'retry-after')) return;
  headers.push(['retry-after', String(Math.max(seconds, 1))]);
}

function textOf({ value }: HeaderAddition): string {
  return value
    .filter(part => typeof part === 'string')
    .join('')
    .trim();
}

function overwrites({ action }: HeaderAddition): boolean {
  return action === 'overwrite' || action === 'overwrite_if_present';
}

function applies({ action, value, keepEmpty }: HeaderAddition, isPresent: boolean): boolean {
  if (value.length === 0 && !keepEmpty) return false;
  return action !== (isPresent ? 'add_if_absent' : 'overwrite_if_present');
}
