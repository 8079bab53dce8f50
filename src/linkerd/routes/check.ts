// Small values that profiles and policies share.
import { token } from '../../resources/http/text';
import type { Regex } from '../../resources/model/matchers';
import { compileRegex } from '../../resources/regex';
import { Validation, type ValidationContext } from '../../resources/validation';
import { messageOf } from '../../util/errors';
import type * as wire from './wire';

const METHODS = ['GET', 'POST', 'PUT', 'DELETE', 'PATCH', 'OPTIONS', 'CONNECT', 'HEAD', 'TRACE'];

/** Only xDS validators read a context. */
export function newCheck(): Validation {
  return new Validation({} as ValidationContext);
}

export function readRegex(field: string, source: string, check: Validation): Regex {
  try {
    return compileRegex(source, check);
  } catch (error) {
    return check.reject(field, `is not a usable RE2 expression: ${messageOf(error)}`);
  }
}

export function readMethod(method: wire.Method, check: Validation): string {
  if (method.type === 'unregistered') return token('method', method.unregistered ?? '', check);
  return METHODS[method.registered ?? -1] ?? check.reject('method', 'names no method');
}

/** From 0 to 1. Unset is all. */
export function readRatio(ratio: wire.Maybe<wire.Ratio>, check: Validation): number {
  if (!ratio) return 1;
  const { numerator, denominator } = ratio;
  if (denominator === 0 || numerator > denominator) {
    check.reject('ratio', `is ${numerator}/${denominator}, which is not from 0 to 1`);
  }
  return numerator / denominator;
}

export function readStatus(field: string, status: number, check: Validation, least = 200): number {
  if (status >= least && status <= 599) return status;
  return check.reject(field, `is ${status}, not an HTTP status from ${least} to 599`);
}

/** Such as `HTTPRoute shop/orders`. */
export function nameOf(metadata: wire.Maybe<wire.Metadata>): string {
  const resource = metadata?.resource;
  if (!resource) return metadata?.default ?? '';
  return `${resource.kind} ${resource.namespace && `${resource.namespace}/`}${resource.name}`;
}
