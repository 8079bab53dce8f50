import {
  type LocalityChoice,
  localityChoiceOf,
  validateLocalityChoice,
} from '../../resources/cluster/lb-policy';
import type { Validation } from '../../resources/validation';
import type { Host } from '../host';
import type { Policy, PolicyType } from '../policy';
import { parseSlowStart, weighEndpoints, type Weighting, withWeights } from './weighting';

type Codec = typeof import('../../wire/generated/policies');
type Settings = Weighting & LocalityChoice;

class RoundRobin implements Policy {
  /** It starts anywhere, so that a fleet of new clients does not all call the first host. */
  constructor(private turn: number) {}

  pick<H extends Host>(ready: readonly H[]): H | undefined {
    const index = this.turn % ready.length;
    this.turn = index + 1;
    return ready[index];
  }
}

function settingsOf(
  message: Parameters<typeof parseSlowStart>[0],
  localities: LocalityChoice,
  check: Validation,
): Settings {
  // gRPC's round robin takes no notice of endpoint weights (gRFC A27).
  const endpointWeights = check.rules.weighsEndpoints;
  return { endpointWeights, slowStart: parseSlowStart(message, check), ...localities };
}

export const roundRobin: PolicyType<Settings> = {
  parse(bytes, check) {
    const { envoy } = require('../../wire/generated/policies') as Codec;
    const decoder = envoy.extensions.load_balancing_policies.round_robin.v3.RoundRobin;
    const { slowStartConfig, localityLbConfig } = check.decode(decoder, bytes);
    const localities = validateLocalityChoice('locality_lb_config', localityLbConfig, check);
    return settingsOf(slowStartConfig, localities, check);
  },
  parseFields(cluster, check) {
    const localities = localityChoiceOf(cluster, check);
    return check.within('round_robin_lb_config', () =>
      settingsOf(cluster.roundRobinLbConfig?.slowStartConfig, localities, check),
    );
  },
  localities: settings => settings,
  expect: weighEndpoints,
  create: (settings, context) =>
    withWeights(new RoundRobin(Math.floor(context.random() * 2 ** 30)), settings, context),
};
