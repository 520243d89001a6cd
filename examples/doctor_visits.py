"""Who sees a doctor? Logistic regression on the RAND Health Insurance Experiment.

The 20,190 person-years are public-domain data that statsmodels ships.
"""

from statsmodels.datasets import randhie

import mlmap

data = randhie.load_pandas().data
formula = "I(mdvis > 0) ~ lncoins + idp + lpi + fmde + physlm + disea + hlthg + hlthf + hlthp"
fit = mlmap.regress(formula, data, family="bernoulli")
print(fit.summary())
