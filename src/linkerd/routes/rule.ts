// What profiles and policies have in common: requests that match go to backends, within limits.
import type { Route, RouteMatch } from '../../resources/model/routes';
import { NONE } from '../../resources/validation';
import type { Backends } from './backends';
import { overridesFor } from './filter';
import { type Limits, NO_LIMITS } from './limits';
import type { Failure, Step } from './steps';

export interface Choice {
  readonly cluster: string;
  /** Zero is used only while all that have a weight are empty. */
  readonly weight: number;
  /** The rule's, and then the backend's own. */
  readonly steps: readonly Step[];
}

export interface Rule {
  readonly name: string;
  readonly choices: readonly Choice[];
  readonly limits: Limits;
  /** Whether a backend with no endpoints gives way to the others. */
  readonly skipsEmpty: boolean;
}

export function failingRule(name: string, failure: Failure, backends: Backends): Rule {
  const choices = [{ cluster: backends.none(), weight: 1, steps: [failure] }];
  return { name, choices, limits: NO_LIMITS, skipsEmpty: false };
}

export function routeOf(target: string, match: RouteMatch, rule: Rule, prefixLength?: number): Route {
  const { timeoutMs, retry, http, bufferLimitBytes } = rule.limits;
  const clusters = rule.choices.map(({ cluster, weight, steps }) => ({
    name: cluster,
    weight,
    filterOverrides: overridesFor({ name: target, steps, prefixLength }),
  }));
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
