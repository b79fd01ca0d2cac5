# Writes cumulative.json. Run from this folder: Rscript write_cumulative.R
library(timereg)
library(jsonlite)
set.seed(1)

# timecox breaks ties at random, so each row's end is first moved by its number / 1000.
case <- function(table, end, formula, max_time, bandwidth = 0.5) {
  data <- getExportedValue("survival", table)
  data[[end]] <- data[[end]] + seq_len(nrow(data)) / 1000
  fit <- timecox(
    as.formula(formula), data, max.time = max_time, bandwidth = bandwidth, Nit = 200, n.sim = 10000
  )
  some <- round(seq(2, nrow(fit$cum), length.out = 6))
  list(
    table = table, end = end, formula = formula, max_time = max_time, bandwidth = bandwidth,
    size = nrow(fit$cum), rows = some - 1, times = fit$cum[some, 1],
    cumulative = unname(fit$cum[some, -1]), variance = unname(fit$var.cum[some, -1]),
    robust_variance = unname(fit$robvar.cum[some, -1]),
    ks = unname(fit$obs.testBeqC), ks_p = unname(fit$pval.testBeqC),
    cvm = unname(fit$obs.testBeqC.is), cvm_p = unname(fit$pval.testBeqC.is)
  )
}

cases <- list(
  veteran = case("veteran", "time", "Surv(time, status) ~ karno + age", 250),
  narrow = case("veteran", "time", "Surv(time, status) ~ karno + trt", 150, 0.35),
  heart = case("heart", "stop", "Surv(start, stop, event) ~ age + year", 150)
)
source <- paste("timecox from timereg", packageVersion("timereg"))
write_json(list(source = source, cases = cases), "cumulative.json", digits = 10, auto_unbox = TRUE, pretty = TRUE)
