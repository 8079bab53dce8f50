import {
  type LocalityChoice,
  localityChoiceOf,
  validateLocalityChoice,
} from '../../resources/cluster/lb-policy';
import type { Validation } from '../../resources/validation';
import type { Host } from '../host';
import type { Policy, PolicyType } from '../policy';
import { parseSlowStart, type SlowStartMessage } from './slow-start';
import { type Weighting, withWeights } from './weighting';

type Settings = Weighting & LocalityChoice;

/** Nearly every gRPC cluster has these. */
const USUAL: Settings = Object.freeze({
  byLocality: true,
  endpointWeights: false,
  slowStart: undefined,
});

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
  message: SlowStartMessage | null | undefined,
  localities: LocalityChoice,
  check: Validation,
): Settings {
  const slowStart = message ? parseSlowStart(message, check) : undefined;
  // gRPC's round robin takes no notice of endpoint weights (gRFC A27).
  const endpointWeights = check.rules.weighsEndpoints;
  if (localities.byLocality && !endpointWeights && !slowStart) return USUAL;
  return { ...localities, endpointWeights, slowStart };
}

export const roundRobin: PolicyType<Settings> = {
  parse(bytes, check) {
    const messages = require('./messages') as typeof import('./messages');
    const { slowStartConfig, localityLbConfig } = check.decode(messages.RoundRobin, bytes);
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
  create(settings, context) {
    const even = new RoundRobin(Math.floor(context.random() * 2 ** 30));
    if (!settings.endpointWeights && !settings.slowStart) return even;
    return withWeights(even, settings, context);
  },
};
