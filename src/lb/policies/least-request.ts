// The policies that draw hosts at random: least request, and random itself.
import {
  type LocalityChoice,
  localityChoiceOf,
  validateLocalityChoice,
} from '../../resources/cluster/lb-policy';
import type { Validation } from '../../resources/validation';
import type { Random } from '../../util/clock';
import type * as wire from '../../wire/config';
import { envoy } from '../../wire/generated/policies';
import type { Host } from '../host';
import type { Policy, PolicyType } from '../policy';
import {
  parseSlowStart,
  type Tunable,
  tunableOf,
  weighEndpoints,
  type Weighting,
  withWeights,
} from './weighting';

const { Random: RandomMessage } = envoy.extensions.load_balancing_policies.random.v3;
const { LeastRequest } = envoy.extensions.load_balancing_policies.least_request.v3;

interface Settings extends Weighting, LocalityChoice {
  readonly choiceCount: number | 'all';
  readonly bias: Tunable;
}

/** What the policy's own message and `least_request_lb_config` have in common. */
type Message = NonNullable<wire.Cluster['leastRequestLbConfig']>;

/** More choices than this are all but sure to find the least busy host, so every host is looked at. */
const MAX_CHOICES = 1000;

function settingsOf(message: Message, localities: LocalityChoice, check: Validation): Settings {
  const count = message.choiceCount?.value ?? 2;
  if (count < 2) check.reject('choice_count', `is ${count}, but must be at least 2`);
  const bias = message.activeRequestBias?.defaultValue ?? 1;
  if (!(bias >= 0 && bias < Infinity)) {
    const problem = `is ${bias}, but must be finite and 0 or more`;
    check.reject('active_request_bias.default_value', problem);
  }
  const choices = Math.min(count, check.rules.maxChoiceCount);
  return {
    ...localities,
    choiceCount: choices > MAX_CHOICES ? 'all' : choices,
    bias: tunableOf(message.activeRequestBias, bias),
    endpointWeights: check.rules.weighsEndpoints,
    slowStart: parseSlowStart(message.slowStartConfig, check),
  };
}

/** Samples `choiceCount` hosts and takes the one with the fewest calls in flight (gRFC A48). */
function sampling(choiceCount: number, random: Random): Policy {
  return {
    pick<H extends Host>(ready: readonly H[]) {
      let best: H | undefined;
      for (let i = 0; i < choiceCount; i++) {
        const host = ready[Math.floor(random() * ready.length)];
        if (host && (!best || host.activeCalls < best.activeCalls)) best = host;
      }
      return best;
    },
  };
}

/** Looks at every host. Each of those that tie has the same chance. */
function scanning(random: Random): Policy {
  return {
    pick<H extends Host>(ready: readonly H[]) {
      let best: H | undefined;
      let ties = 0;
      for (const host of ready) {
        if (best && host.activeCalls > best.activeCalls) continue;
        ties = host.activeCalls === best?.activeCalls ? ties + 1 : 1;
        if (ties === 1 || random() * ties < 1) best = host;
      }
      return best;
    },
  };
}

export const leastRequest: PolicyType<Settings> = {
  parse(bytes, check) {
    const message = check.decode(LeastRequest, bytes);
    const { selectionMethod: method, localityLbConfig } = message;
    if (!(method in LeastRequest.SelectionMethod)) {
      check.reject('selection_method', `is unknown (${method})`);
    }
    const localities = validateLocalityChoice('locality_lb_config', localityLbConfig, check);
    const settings = settingsOf(message, localities, check);
    const scans = method === LeastRequest.SelectionMethod.FULL_SCAN;
    return scans ? { ...settings, choiceCount: 'all' } : settings;
  },
  parseFields(cluster, check) {
    const localities = localityChoiceOf(cluster, check);
    return check.within('least_request_lb_config', () =>
      settingsOf(cluster.leastRequestLbConfig ?? {}, localities, check),
    );
  },
  localities: settings => settings,
  expect: weighEndpoints,
  create(settings, context) {
    const { choiceCount: count, bias } = settings;
    const even = count === 'all' ? scanning(context.random) : sampling(count, context.random);
    return withWeights(even, settings, context, bias);
  },
};

/** Every ready host is as likely as the next. Envoy's takes no notice of weights either. */
export const random: PolicyType<LocalityChoice> = {
  parse(bytes, check) {
    const { localityLbConfig } = check.decode(RandomMessage, bytes);
    return validateLocalityChoice('locality_lb_config', localityLbConfig, check);
  },
  parseFields: localityChoiceOf,
  localities: settings => settings,
  create: (_, context) => sampling(1, context.random),
};
