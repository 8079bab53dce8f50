import { weighsLocalities } from '../../resources/lb-policy';
import type { PolicyType } from '../policy';
import { Random } from './messages';

/**
 * Any ready host, each as likely as the next. Envoy's takes no notice of endpoint weights either.
 */
export const random: PolicyType<{ readonly byLocality: boolean }> = {
  parse: (bytes, check) => ({
    byLocality: Boolean(check.decode(Random, bytes).localityLbConfig?.localityWeightedLbConfig),
  }),
  parseFields: (cluster, check) => ({ byLocality: weighsLocalities(cluster, check) }),
  byLocality: settings => settings.byLocality,
  create: (_, context) => ({ pick: ready => ready[Math.floor(context.random() * ready.length)] }),
};
