// Small values that profiles and policies share.
import { RULES } from '../../resources/profile';
import { token } from '../../resources/route/reading';
import { FieldError, Validation, type ValidationContext } from '../../resources/validation';
import type * as wire from './wire';

const METHODS = ['GET', 'POST', 'PUT', 'DELETE', 'PATCH', 'OPTIONS', 'CONNECT', 'HEAD', 'TRACE'];

const MAX_CONTAINED = 100;

/** Reads one message of a controller's. */
export class Check extends Validation {
  private readonly contained: string[] = [];

  constructor() {
    // Only xDS validators read the rest of a context. Under these rules every refusal is thrown.
    super({ rules: RULES.grpc } as ValidationContext);
  }

  override get skipped(): readonly string[] {
    return [...super.skipped, ...this.contained];
  }

  /**
   * Reads a part whose fault must not cost the rest of the message. Such a fault is reported with
   * its `effect`, and `instead` gives what takes the part's place.
   */
  tolerate<T, U>(effect: string, read: () => T, instead: (problem: string) => U): T | U {
    try {
      return read();
    } catch (error) {
      if (!(error instanceof FieldError)) throw error;
      if (this.contained.length < MAX_CONTAINED) {
        this.contained.push(`${error.message} (${effect})`);
      }
      return instead(error.message);
    }
  }
}

export function readMethod(method: wire.Method, check: Validation): string {
  if (method.type === 'unregistered') return token('method', method.unregistered ?? '', check);
  return METHODS[method.registered ?? -1] ?? check.reject('method', 'names no method');
}

/** Gives a share from 0 to 1. A ratio that is unset means every request. */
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

/** Names a Kubernetes resource, as in `HTTPRoute shop/orders`. */
export function nameOf(metadata: wire.Maybe<wire.Metadata>): string {
  const resource = metadata?.resource;
  if (!resource) return metadata?.default ?? '';
  return `${resource.kind} ${resource.namespace && `${resource.namespace}/`}${resource.name}`;
}
