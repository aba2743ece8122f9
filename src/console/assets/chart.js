// Bars of how many items will expire in each coming period.

import { element, fill } from "./dom.js";
import * as format from "./format.js";

const TICKS = 6;

/** @param {{label: string, kind: string, forecast: Forecast}[]} series They have the same periods. */
export function chart(series) {
  const { startTime, bucketWidth, bucketCounts } = series[0].forecast;
  const width = parseFloat(bucketWidth) * 1000;
  const counts = series.map(({ forecast }) => [forecast.immediateCount, ...forecast.bucketCounts].map(Number));
  const top = roundUp(Math.max(...counts.flat()));
  const offset = (/** @type {number} */ periods) => format.span(periods * width).replace(/ 00.$/, "");

  const truncated = series.flatMap(({ forecast }) => forecast.truncateTime ?? []).sort()[0];
  const exactPeriods = truncated ? (Date.parse(truncated) - Date.parse(startTime)) / width : Infinity;

  const readout = element("span", "readout");
  const columns = counts[0].map((_, period) => {
    const bars = series.map(({ kind }, place) => {
      const bar = element("i", period === 0 ? "immediate" : kind);
      bar.style.height = counts[place][period] ? `max(2px, ${(counts[place][period] / top) * 100}%)` : "0";
      return bar;
    });
    const when = period === 0 ? "At once" : `${offset(period - 1)} to ${offset(period)}`;
    const title = `${when}: ${series.map(({ label }, place) => `${format.number(counts[place][period])} ${label.toLowerCase()}`).join(", ")}`;
    const className = period >= exactPeriods ? "uncounted" : "";
    return element(
      "div",
      { className, onpointerenter: () => fill(readout, title), onpointerleave: () => fill(readout) },
      ...bars,
    );
  });

  const totals = series.map(({ label, forecast }, place) => {
    const total = counts[place].reduce((sum, each) => sum + each);
    return `${label}: ${forecast.truncateTime ? "at least " : ""}${format.count(total, "item")}`;
  });
  const legend = series.map(({ kind }, place) => element("span", {}, element("i", kind), totals[place]));
  const immediate = Math.max(...counts.map(([first]) => first));
  const ticks = Array.from({ length: TICKS + 1 }, (_, tick) =>
    tick ? offset((bucketCounts.length * tick) / TICKS) : "now",
  );
  const description = `Expiries in the next ${offset(bucketCounts.length)}. ${totals.join(". ")}.`;
  return element(
    "figure",
    "chart",
    element(
      "figcaption",
      {},
      ...legend,
      immediate > 0 && element("span", {}, element("i", "immediate"), "At once"),
      readout,
    ),
    element(
      "div",
      { className: "scale", ariaHidden: "true" },
      ...[top, top / 2, 0].map((value) => element("span", {}, format.number(value))),
    ),
    element("div", { className: "bars", role: "img", ariaLabel: description }, ...columns),
    element("div", { className: "ticks", ariaHidden: "true" }, ...ticks.map((tick) => element("span", {}, tick))),
    truncated &&
      element(
        "small",
        {},
        `There were too many items to count in one call: counts from ${format.instant(truncated)} on are too low.`,
      ),
  );
}

/** To a round, even number, so that half of it is whole too. @param {number} value */
function roundUp(value) {
  const step = Math.max(2, 2 * 10 ** Math.floor(Math.log10(value / 2)));
  return Math.max(2, Math.ceil(value / step) * step);
}
