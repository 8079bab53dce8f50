import {
  type LocalityChoice,
  localityChoiceOf,
  validateLocalityChoice,
} from '../../resources/cluster/lb-policy';
import type { PolicyType } from '../policy';
import { Random } from './messages';

/**
 * Any ready host, each as likely as the next. Envoy's takes no notice of endpoint weights either.
 */
export const random: PolicyType<LocalityChoice> = {
  parse: (bytes, check) =>
    validateLocalityChoice(
      'locality_lb_config',
      check.decode(Random, bytes).localityLbConfig,
      check,
    ),
  parseFields: localityChoiceOf,
  localities: settings => settings,
  create: (_, context) => ({ pick: ready => ready[Math.floor(context.random() * ready.length)] }),
};
