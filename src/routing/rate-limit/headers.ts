// The headers that a rate limit adds, from its configuration or from its service.
import { validateAdditions as validateWithOperators } from '../../resources/http/header-edits';
import type { HeaderAddition } from '../../resources/model/http';
import type { Validation } from '../../resources/validation';
import type { Exchange, Refusal } from '../filters/filter';

export type Header = readonly [name: string, value: string];

const NAME = /^[!#$%&'*+.^_`|~\da-z-]+$/;
const VALUE = /^[\t -~]*$/;
/** These say where a message goes or ends, or belong to one connection. */
const RESERVED =
  /^(host|content-length|transfer-encoding|te|trailer|connection|keep-alive|proxy-connection|upgrade|http2-settings|expect|__proto__)$/;

export function isSafeHeader(name: string, value: string): boolean {
  return NAME.test(name) && VALUE.test(value) && !RESERVED.test(name);
}

/** One that has a `%COMMAND%` operator, or that is not safe, is skipped. */
export function validateAdditions(
  field: string,
  options: Parameters<typeof validateWithOperators>[1],
  check: Validation,
): readonly HeaderAddition[] {
  return validateWithOperators(field, options, check).filter((addition, index) => {
    const isPlain = addition.value.every(part => typeof part === 'string');
    const isUsable = isPlain && isSafeHeader(addition.name, textOf(addition));
    if (!isUsable) check.skip(`${field}[${index}]`);
    return isUsable;
  });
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

export function addToRequest(exchange: Exchange, additions: readonly HeaderAddition[]): void {
  for (const addition of additions) {
    if (!applies(addition, exchange.request.header(addition.name) !== undefined)) continue;
    exchange.addRequestHeader?.(addition.name, textOf(addition), overwrites(addition));
  }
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
