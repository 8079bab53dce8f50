// What profiles and policies have in common: requests that match go to backends, within limits.
import type { Route, RouteMatch } from '../../resources/model/routes';
import { NONE, type Validation } from '../../resources/validation';
import type { Backends } from './backends';
import { overridesFor } from './filter';
import { type Limits, NO_LIMITS } from './limits';
import type { Failure, Step } from './steps';

export interface Choice {
  readonly cluster: string;
  /** Zero is used only while all that have a weight are empty or down. */
  readonly weight: number;
  /** The rule's, and then the backend's own. */
  readonly steps: readonly Step[];
  readonly isInvalid?: boolean;
}

export interface Rule {
  readonly name: string;
  readonly choices: readonly Choice[];
  readonly limits: Limits;
  /** Whether a sidecar would take timeouts and retries from a request's `l5d-*` headers. */
  readonly allowsL5dHeaders?: boolean;
  /** Whether a backend that is empty or down gives way to the others. */
  readonly skipsEmpty: boolean;
}

const MAX_CHOICES = 100_000;

/** Every match gets its own list of backends, so a small message can ask for a great many. */
export function checkChoices(count: number, check: Validation): void {
  if (count <= MAX_CHOICES) return;
  check.reject('routes', `have over the limit of ${MAX_CHOICES} pairs of a match and a backend`);
}

export function failingRule(name: string, failure: Failure, backends: Backends): Rule {
  const choices = [{ cluster: backends.none(), weight: 1, steps: [failure] }];
  return { name, choices, limits: NO_LIMITS, skipsEmpty: false };
}

function hostSetBy(steps: readonly Step[]): string | undefined {
  const edits = steps.flatMap(step => (step.kind === 'request' ? step.edits : []));
  return edits.findLast(({ name }) => name === 'host')?.value;
}

export function routeOf(
  target: string,
  match: RouteMatch,
  rule: Rule,
  prefixLength?: number,
): Route {
  const { timeoutMs, retry, http, bufferLimitBytes } = rule.limits;
  const { allowsL5dHeaders } = rule;
  const clusters = rule.choices.map(({ cluster, weight, steps, isInvalid }) => {
    const hostRewrite = hostSetBy(steps);
    return {
      name: cluster,
      weight,
      ...(isInvalid && { neverSkipped: true }),
      ...(hostRewrite && { http: { hostRewrite } }),
      filterOverrides: overridesFor({ name: target, steps, prefixLength, allowsL5dHeaders }),
    };
  });
  return {
    name: rule.name,
    match,
    action: {
      kind: 'forward',
      clusters,
      timeoutMs,
      retry,
      hashPolicies: NONE,
      rewritesHost: false,
      skipsEmpty: rule.skipsEmpty && clusters.length > 1,
      http,
    },
    ...(bufferLimitBytes !== undefined && { http: { bufferLimitBytes } }),
    filterOverrides: {},
  };
}
